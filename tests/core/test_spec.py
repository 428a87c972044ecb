import itertools
import subprocess
import sys

import pytest

from nvfp4_plugins import ExecutionSpec, record
from nvfp4_plugins.errors import SettingError
from nvfp4_plugins.spec import PRESETS

VERSION_1 = {
    "version": 1,
    "weight_scale": "expert",
    "activation_scale": "row",
    "four_over_six": True,
    "backward": "dequantized",
    "bf16_last_layers": 0.15,
    "swiglu_cast": "before",
    "router_weight": "after_fc2",
    "alignment": "strict",
}


def test_stored_specs_and_records_of_version_1_open():
    spec = ExecutionSpec.preset("miles", alignment="strict")
    assert ExecutionSpec.from_dict(VERSION_1) == spec == record.read_record({"version": 1, "spec": VERSION_1})
    assert ExecutionSpec(alignment="strict").fingerprint == "cbb4a391742f9b60"
    with pytest.raises(SettingError, match="upgrade"):
        record.read_record({"version": 2, "spec": VERSION_1})


def test_every_field_changes_the_fingerprint_and_survives_yaml():
    changes = [
        {},
        {"weight_scale": "expert"},
        {"activation_scale": "tensor"},
        {"four_over_six": True},
        {"backward": "original"},
        {"bf16_last_layers": 0.1},
        {"swiglu_cast": "after"},
        {"router_weight": "before_fc2"},
        {"alignment": "experts"},
    ]
    specs = {ExecutionSpec(**(a | b)) for a, b in itertools.product(changes, changes)}
    assert len({spec.fingerprint for spec in specs}) == len({spec.describe() for spec in specs}) == len(specs)
    for spec in (*specs, *map(ExecutionSpec.preset, PRESETS)):
        assert ExecutionSpec.from_yaml(spec.to_yaml()) == spec
    assert len({ExecutionSpec(bf16_last_layers=zero).fingerprint for zero in (0, 0.0, -0.0)}) == 1


def test_a_spec_in_words():
    assert ExecutionSpec(alignment="strict").describe() == (
        "W4A4 experts (preset default): one weight scale per row, one activation scale per token, "
        "last 15% of layers in BF16, alignment=strict"
    )
    assert ExecutionSpec.preset("w4a16", bf16_last_layers=0).describe() == (
        "W4A16 experts: one weight scale per row, all layers"
    )
    assert ExecutionSpec().unquantized().describe() == "BF16 experts"
    assert all(f"(preset {name})" in ExecutionSpec.preset(name).describe() for name in PRESETS)


@pytest.mark.parametrize(
    ("share", "layers", "kept"), [(0.15, 48, 7), (0.15, 6, 0), (0.15, 20, 3), (0.29, 100, 29), (0, 9, 0)]
)
def test_last_layers_stay_in_bf16(share, layers, kept):
    quantized = [ExecutionSpec(bf16_last_layers=share).for_layer(i, layers).quantized for i in range(layers)]
    assert quantized == [True] * (layers - kept) + [False] * kept


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_spec_files_as_editors_save_them(tmp_path, encoding):
    (tmp_path / "a.yaml").write_bytes("# café\r\npreset: miles\r\nbackward: original \r\n\r\n".encode(encoding))
    spec = ExecutionSpec.from_options(
        {"spec": str(tmp_path / "a.yaml"), "four_over_six": "False", "bf16_last_layers": ".5"}
    )
    assert spec == ExecutionSpec(weight_scale="expert", backward="original", bf16_last_layers=0.5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("backwards: original", "did you mean 'backward'"),
        ("preset: mile", "did you mean 'miles'"),
        ("backward: original\nbackward: dequantized", "given twice"),
        ("bf16_last_layers: 15", "0.15 for 15%"),
        ("bf16_last_layers: 0,15", "0.15 for 15%"),
        ("bf16_last_layers: .nan", "0.15 for 15%"),
        ("four_over_six: 1", "neither true nor false"),
        ("weight_scale: none", "activation_scale=none"),
        ("alignment: [strict]", "not one of"),
        ("version: 2", "upgrade"),
        ("version: '1'", "write `version: 1`"),
        ("", "mapping"),
        ("a: [", "not valid YAML"),
        ("self: 1", "unknown spec key 'self'"),
        ("bf16_last_layers: 2024-13-45", "not valid YAML"),
        ("four_over_six: !!bool maybe", "not valid YAML"),
        ("? [a]\n: 1", "not valid YAML"),
        ("[" * 3000, "nested more than 16"),
        ("backward: [&a [x, x], &b [*a, *a]]", "line 1 has an alias of a list"),
        ("backward: [&a " + "x" * 9000 + ", *a" * 9000 + "]", "(?<=yaml: )backward=.{,300}$"),
        ("#" * 70000, "larger than 64 KiB"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_spec_files_name_the_cause(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(SettingError, match=f"a.yaml: .*{message}"):
        ExecutionSpec.load(tmp_path / "a.yaml")


def test_a_spec_file_may_repeat_a_value_by_an_alias():
    assert ExecutionSpec.from_yaml("weight_scale: &a none\nactivation_scale: *a") == ExecutionSpec().unquantized()


def test_what_trainers_and_engines_import_without_the_flag_is_light():
    modules = "nvfp4_plugins, nvfp4_plugins.cli, nvfp4_plugins.samplers.vllm"
    code = f"import sys, {modules}; print({{'torch', 'transformers', 'verl', 'vllm'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
