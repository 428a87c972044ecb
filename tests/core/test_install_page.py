"""The commands of docs/install.md install what the test suites run on."""

import argparse
import re
import shlex

import pytest
from helpers import ROOT

PAGE = (ROOT / "docs/install.md").read_text(encoding="utf-8")
COMMANDS = dict(re.findall(r"^### (.*)\n\n```bash\n((?s:.*?))```", PAGE, re.M))
ENVIRONMENTS = {
    "verl with vLLM": "verl",
    "verl with SGLang": "sglang",
    "verl with Megatron": "megatron",
    "OpenRLHF": "openrlhf",
    "vLLM alone": "latest",
    "SGLang alone": "sglang-alone",
}
FOR_TESTS_ONLY = {"pytest", "matplotlib", "numpy<2.4"}


def requirements(name):
    lines = (line.partition("#")[0].strip() for line in (ROOT / "ci/requirements" / name).read_text().splitlines())
    return {one for line in lines if line for one in (requirements(line[3:]) if line.startswith("-r ") else [line])}


def test_every_command_has_an_environment():
    assert list(COMMANDS) == list(ENVIRONMENTS)


@pytest.mark.parametrize(("title", "name"), ENVIRONMENTS.items())
def test_a_command_installs_what_its_suite_does(title, name):
    words = shlex.split(COMMANDS[title].replace("\\\n", ""))
    assert words[:4] == ["uv", "pip", "install", "."]
    parser = argparse.ArgumentParser()
    parser.add_argument("packages", nargs="+")
    parser.add_argument("--overrides")
    parser.add_argument("--no-build-isolation-package")
    command, overrides = parser.parse_args(words[4:]), f"ci/requirements/{name}.overrides.txt"
    assert set(command.packages) == requirements(f"{name}.txt") - FOR_TESTS_ONLY
    assert command.overrides == (overrides if (ROOT / overrides).exists() else None)
