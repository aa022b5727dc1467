"""What a layer of experts must compute, in float64."""

import torch

from quantdock.weight import Weight


def dense(matrix):
    return (matrix.dequantize() if isinstance(matrix, Weight) else matrix).double()


def expected_output(experts, activation, x, ids, weights, weights_on_inputs=False):
    def product(x, matrix, bias):
        return x @ dense(matrix).T + (0 if bias is None else bias)

    result = x.new_zeros(len(x), len(dense(experts[0].down)), dtype=torch.float64)
    for number, expert in enumerate(experts):
        rows, slots = (ids == number).nonzero(as_tuple=True)
        shares = weights[rows, slots, None].double()
        inputs = x[rows].double() * (shares if weights_on_inputs else 1)
        hidden = [product(inputs, expert.up, expert.up_bias)]
        if expert.gate is not None:
            hidden.insert(0, product(inputs, expert.gate, expert.gate_bias))
        outputs = product(activation.apply(*hidden), expert.down, expert.down_bias)
        result.index_add_(0, rows, outputs * (1 if weights_on_inputs else shares))
    return result
