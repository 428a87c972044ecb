"""The pretrained models of the opt-in tests. Run as a script, it downloads them, as the tests have no network."""

from huggingface_hub import snapshot_download

GRANITE, SMOLLM = "ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"


def folder(name):
    return snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "*.txt", "*.jinja"])


if __name__ == "__main__":
    print(*map(folder, (GRANITE, SMOLLM)), sep="\n")
