"""Makes exports, reads them and damages them."""

import json

from safetensors.torch import load_file, save_file
from samplers import Holder

from nvfp4_plugins import record
from nvfp4_plugins.cli import main


def export(checkpoint, out, *arguments):
    assert main(["export", str(checkpoint), str(out), *map(str, arguments)]) == 0
    return out


def tensors_in(folder):
    return {name: tensor for path in sorted(folder.glob("*.safetensors")) for name, tensor in load_file(path).items()}


def loaded(model, tensors, spec=None):
    """A sampler of the model's shape, which has read an export's tensors."""
    holder = Holder(model, spec or record.recorded_spec(model.config))
    holder.take(tensors.items())
    return holder


def change_tensors(folder, change):
    """`change` edits the dictionary of a folder's only shard."""
    (path,) = folder.glob("*.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path)


def change_config(folder, change):
    change(config := json.loads((folder / "config.json").read_text()))
    (folder / "config.json").write_text(json.dumps(config))


def report_of(folder):
    return json.loads((folder / "nvfp4_export.json").read_text())
