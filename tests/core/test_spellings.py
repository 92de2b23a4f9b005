"""PyTorch's names get an error that gives ours."""

import re
from operator import attrgetter

import pytest

import portanet as pn
from portanet.core.spellings import SPELLINGS

pytestmark = pytest.mark.usefixtures("cpu")


def test_each_name_is_pytorchs_and_is_absent_with_its_spelling(torch):
    for key, spelling in SPELLINGS.items():
        prefix, _, name = key.rpartition(".")
        owners = {"x": (pn.ones(2), torch.Tensor), "pn": (pn, torch)}
        for ours, theirs in [owners[prefix]] if prefix else owners.values():
            assert (hasattr(theirs, name), hasattr(ours, name), name in dir(ours)) == (True, False, False), key
            with pytest.raises(AttributeError, match=f"no attribute '{name}'.*{re.escape(spelling)}"):
                getattr(ours, name)


def test_each_spelling_names_things_that_exist():
    owners = {"x": pn.ones((2, 2)), "pn": pn}
    for prefix, path in re.findall(r"\b(x|pn)\.([\w.]+)", " ".join(SPELLINGS.values())):
        attrgetter(path)(owners[prefix])


def test_assigning_data_is_answered_unless_a_subclass_keeps_its_own():
    class Labelled(pn.nn.Parameter):
        pass

    with pytest.raises(AttributeError, match=r"x\[\.\.\.\] = value"):
        pn.nn.Parameter(pn.ones(2)).data = pn.zeros(2)
    labelled = Labelled(pn.ones(2))
    labelled.data, labelled.view = "mine", "too"
    assert (labelled.data, labelled.view) == ("mine", "too")


def test_other_names_get_the_usual_error_and_reads_stay_specialized():
    with pytest.raises(AttributeError, match=r"^module 'portanet' has no attribute 'dog'$"):
        pn.dog  # noqa: B018
    assert not hasattr(pn.Tensor, "view")
    assert not hasattr(pn.Tensor, "__getattr__")
