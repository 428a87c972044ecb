import functools
import types

import pytest
import torch

from nvfp4_plugins.errors import SettingError
from nvfp4_plugins.patch_points import wraps


def add(amount, own, *arguments):
    return own(*arguments) + amount


def test_one_wrapper_is_refused_twice_but_others_stack_and_each_owner_counts_alone():
    class Engine:
        def step(self):
            return 0

    class Child(Engine):
        pass

    wraps(Engine, "step")(functools.partial(add, 1))
    wraps(Engine, "step")(lambda own, engine: 10 * own(engine))
    with pytest.raises(RuntimeError, match=r"^Engine.step is wrapped twice by the function at .*test_patch_points"):
        wraps(Engine, "step")(functools.partial(add, 2))
    for owner in (Child, one := Engine()):
        wraps(owner, "step")(functools.partial(add, 1))
    assert (Engine().step(), Child().step(), one.step()) == (10, 11, 11)
    with pytest.raises(RuntimeError, match="wrapped twice"):
        wraps(one, "step")(functools.partial(add, 1))


def save(own, model, folder):
    return "wrapped", own(model, folder)


@pytest.mark.parametrize(
    "release", [lambda model, folder: 1, lambda module, path: 1, lambda model, folder, tag=None: 1, lambda *given: 1]
)
def test_a_release_may_rename_arguments_and_add_optional_ones(release):
    wraps(owner := types.SimpleNamespace(save=release), "save")(save)
    assert owner.save("model", "folder") == ("wrapped", 1)


@pytest.mark.parametrize(
    ("release", "message"),
    [
        (lambda folder, model: 1, "takes `model` as argument 2, and not as argument 1"),
        (lambda model, folder, tag: 1, "required argument `tag`"),
        (lambda model, folder, *, tag: 1, "required argument `tag`"),
        (lambda model: 1, "no argument `folder`"),
    ],
)
def test_a_signature_that_the_wrapper_cannot_serve_is_refused(release, message):
    with pytest.raises(SettingError, match=f"{message}.*: install a supported release"):
        wraps(owner := types.SimpleNamespace(save=release), "save")(save)
    assert owner.save is release


def test_a_wrapper_may_call_self_by_the_name_of_another_argument():
    class Mesh:
        def size(self, mesh=None):
            return 1

    wraps(Mesh, "size")(lambda own, mesh: own(mesh) + 1)
    assert Mesh().size() == 2


def test_a_wrapper_that_passes_the_rest_on_takes_new_arguments_and_built_ins():
    owner = types.SimpleNamespace(save=lambda model, folder, *, tag: tag, neg=torch.neg)
    for name in ("save", "neg"):
        wraps(owner, name)(lambda own, first, *rest, **keywords: 2 * own(first, *rest, **keywords))
    assert (owner.save(0, 0, tag=3), owner.neg(torch.ones(()))) == (6, -2)
