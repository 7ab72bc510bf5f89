import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from fastrec.nn import pack, unpack


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize("lengths", [[2, 0, 5], [0, 0], [1], [3, 2000] * 25])
def test_unpack_pads_as_torch_does_and_pack_undoes_it(left, lengths):
    values, lengths = torch.randn(sum(lengths), 2, 3), torch.tensor(lengths)
    offsets = torch.tensor([0, *lengths.cumsum(0)])
    padded = unpack(values, offsets.int(), left=left, fill=-1)
    assert torch.equal(
        padded, pad_sequence(values.split(lengths.tolist()), True, -1, "left" if left else "right")
    )
    for packed in pack(padded, lengths, left=left), pack(padded, padded[..., 0, 0] != -1):
        torch.testing.assert_close(packed, (values, offsets), atol=0, rtol=0)


def test_ids_holes_a_chosen_length_and_rows_past_the_end():
    ids = torch.tensor([[0, 7, 0, 8], [9, 0, 0, 0]])
    values, offsets = pack(ids, ids != 0)
    assert (values.tolist(), offsets.tolist()) == ([7, 8, 9], [0, 2, 3])
    assert unpack(values, offsets[:2], 3, left=True).tolist() == [[0, 7, 8]]
    assert unpack(*pack(ids[:0], ids[:0] != 0)).shape == (0, 0)


def test_gradients():
    padded, lengths = torch.randn(3, 4, 2, dtype=torch.float64, requires_grad=True), torch.tensor([4, 0, 2])
    assert torch.autograd.gradcheck(lambda x: unpack(*pack(x, lengths), 5, left=True), padded)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: pack(x[0], torch.tensor([1])), "padded must have shape"),
        (lambda x: pack(x, torch.tensor([1, 4])), "between 0 and the padded length, 3"),
        (lambda x: pack(x, torch.tensor([-1, 2])), "between 0 and"),
        (lambda x: pack(x, torch.tensor([1])), r"lengths must have shape \[2\]"),
        (lambda x: pack(x, x), "int32 or int64"),
        (lambda x: pack(x, x.T > 0), r"the mask must have shape \[2, 3\]"),
        (lambda x: unpack(x, torch.tensor([0, 3])), "offsets must start at 0"),
        (lambda x: unpack(x, torch.tensor([0, 2]), 1), "the longest sequence has 2"),
    ],
)
def test_wrong_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.zeros(2, 3))
