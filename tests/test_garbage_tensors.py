"""What a tensor that is marked as garbage allows. The marks work alike on the CPU."""

import copy
import gc
import io
import pickle

import pytest
import torch
from torch import nn

from pglife._torch.aborts import garbage, samples, saving


class Spoilt(Exception):
    pass


def spoil(*tensors):
    for tensor in tensors:
        content = samples.sample(tensor)
        garbage.taint(tensor, lambda: None, Spoilt).content = content


@pytest.fixture
def model():
    made = nn.Linear(3, 2)
    spoil(*made.parameters())
    return made


@pytest.mark.parametrize(
    "use",
    [
        lambda model: model(torch.ones(3)),
        lambda model: model.weight.tolist(),
        lambda model: model.weight.data.sum(),
        lambda model: model.weight.T[0].clone(),
        lambda model: model.bias.detach().numpy(),
        lambda model: model.bias.data_ptr(),
        lambda model: model.double(),
        lambda model: model.bias.data.mul_(0),
        lambda model: f"{model.bias[0]:.2f}",
        lambda model: torch.cat([torch.ones(2), model.bias]),
        lambda model: torch.ones(2).copy_(model.bias),
        lambda model: nn.Linear(3, 2).load_state_dict(model.state_dict()),
        lambda model: copy.deepcopy(model),
        lambda model: pickle.dumps(model.state_dict()),
    ],
)
def test_whatever_reads_the_values_raises(model, use):
    with pytest.raises((Spoilt, RuntimeError)) as raised:
        use(model)
    assert raised.type is Spoilt or "While copying" in str(raised.value)
    assert garbage.is_tainted(model.bias) or garbage.is_tainted(model.weight)


def test_a_save_raises_before_it_opens_its_file(model, tmp_path):
    (path := tmp_path / "model.pt").write_text("good")
    for value in (model, model.state_dict(), {"inside": [Spoilt(), (model.bias,)]}):
        with pytest.raises(Spoilt):
            torch.save(value, path)
    assert path.read_text() == "good"


def test_what_reads_no_values_works(model):
    optimizer = torch.optim.SGD(model.to("cpu").parameters(), 0.1)
    optimizer.zero_grad()
    assert (model.weight.shape, model.weight.numel(), len(model.bias)) == ((2, 3), 6, 2)
    assert isinstance(model.weight, nn.Parameter)
    assert "garbage" in repr(model.weight)
    assert garbage.is_tainted(model.weight)


@pytest.mark.parametrize(
    "overwrite",
    [
        lambda model: model.load_state_dict(nn.Linear(3, 2).state_dict()),
        lambda model: model.reset_parameters(),
        lambda model: [each.fill_(1) for each in model.state_dict().values()],
        lambda model: [setattr(p, "data", torch.zeros_like(p)) for p in model.parameters()],
    ],
)
def test_a_tensor_works_again_once_it_is_overwritten(model, overwrite):
    overwrite(model)
    model(torch.ones(3)).sum().backward()
    assert [(type(each), vars(each)) for each in model.parameters()] == [(nn.Parameter, {})] * 2
    torch.save(model, io.BytesIO())


def test_a_tensor_stays_spoilt_until_every_part_is_overwritten():
    spoil(value := torch.ones(4, 2))
    for _ in range(2):
        value[:2].zero_()
        with pytest.raises(Spoilt):
            value.sum()
    value.detach().narrow(0, 2, 2).fill_(2)
    assert value.sum() == 8


def test_a_checksum_covers_every_byte_of_a_view_and_can_be_given_up():
    whole = torch.zeros(3_000_000)
    view = whole[100:-100]
    seen = {samples.checksum(view, lambda: True)}
    whole[99] = whole[-100] = 1
    assert samples.checksum(view, lambda: True) in seen
    for place in (0, 300, 1_048_576, 2_500_000, -1):
        view[place] = 1
        seen.add(samples.checksum(view, lambda: True))
    assert len(seen) == 6
    assert samples.checksum(view, iter([True, False]).__next__) is None


def test_the_guard_on_saves_goes_with_the_last_mark():
    spoil(value := torch.ones(1))
    assert torch.save.__code__.co_name != "save"
    del value
    gc.collect()  # for the tensors of other tests
    torch.save(1, io.BytesIO())
    assert torch.save.__code__.co_name == "save"


@pytest.mark.parametrize("place", [0, 5000, 9999])
def test_a_sample_covers_the_ends_and_the_middle_of_a_view(place):
    whole = torch.zeros(20_000)
    view = whole[100:10_100]
    before = samples.sample(view)
    whole[99] = whole[10_100] = 1
    assert samples.sample(view) == before
    view[place] = 1
    assert samples.sample(view) != before


def test_tensors_are_found_in_containers_and_objects():
    inner = Spoilt()
    inner.value, cycle = torch.ones(1), []
    cycle.append(cycle)
    found = saving.tensors_in({"a": [cycle, (inner,)], "b": nn.Linear(1, 1), "c": torch})
    assert len(found) == 3
