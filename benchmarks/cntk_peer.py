"""CNTK 2.7's side of the CPU benchmark. It runs under CNTK's Python 3.6, and answers one JSON line with another."""

import json
import sys
import time

import cntk
import numpy as np
import scipy.sparse
from cntk import layers

RANDOM = np.random.RandomState(0)


def mlp():
    x = cntk.input_variable(784, name="x")
    return layers.Sequential([layers.Dense(512, cntk.relu), layers.Dense(512, cntk.relu), layers.Dense(10)])(x)


def convolution(x, outputs, size, stride=1, groups=1, gain=1.0):
    """With batch normalisation, whose variance is 1 rather than the 0 that an untrained layer has."""
    shape = outputs, x.shape[0] // groups, size, size
    kernel = cntk.parameter(init=np.float32(RANDOM.normal(0, (2 * gain / np.prod(shape[1:])) ** 0.5, shape)))
    x = cntk.convolution(
        kernel, x, (x.shape[0] // groups, stride, stride), auto_padding=[False, True, True], groups=groups
    )
    scale, bias = cntk.parameter(outputs, init=1), cntk.parameter(outputs, init=0.1)
    mean, variance = cntk.constant(0.1, outputs), cntk.constant(1, outputs)
    return cntk.batch_normalization(x, scale, bias, mean, variance, True, running_count=cntk.constant(1))


def resnet(depth):
    x = cntk.relu(convolution(cntk.input_variable((3, 224, 224), name="x"), 64, 7, 2))
    x = layers.MaxPooling((3, 3), 2, pad=True)(x)
    for stage, blocks in enumerate({18: (2, 2, 2, 2), 50: (3, 4, 6, 3)}[depth]):
        for block in range(blocks):
            width, stride = 64 << stage, 2 if stage and not block else 1
            outputs = width if depth == 18 else 4 * width
            skip = x if x.shape[0] == outputs else convolution(x, outputs, 1, stride)
            if depth == 50:
                x = cntk.relu(convolution(x, width, 1))
            x = cntk.relu(convolution(x, width, 3, stride))
            x = cntk.relu(convolution(x, outputs, 3 if depth == 18 else 1, gain=0.25) + skip)
    return layers.Dense(1000)(layers.GlobalAveragePooling()(x))


def mobilenet():
    x = cntk.clip(convolution(cntk.input_variable((3, 224, 224), name="x"), 32, 3, 2), 0, 6)
    stages = (1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)
    for growth, outputs, blocks, stride in stages:
        for block in range(blocks):
            width = x.shape[0] * growth
            wide = cntk.clip(convolution(x, width, 1), 0, 6) if growth > 1 else x
            wide = cntk.clip(convolution(wide, width, 3, 1 if block else stride, groups=width), 0, 6)
            x = x + convolution(wide, outputs, 1) if block else convolution(wide, outputs, 1)
    return layers.Dense(1000)(layers.GlobalAveragePooling()(cntk.clip(convolution(x, 1280, 1), 0, 6)))


def recurrent(cell):
    x = cntk.sequence.input_variable(256, name="x")
    return layers.Recurrence(cell(256))(layers.Recurrence(cell(256))(x))


NETWORKS = {
    "MLP": mlp,
    "ResNet-18": lambda: resnet(18),
    "ResNet-50": lambda: resnet(50),
    "MobileNetV2": mobilenet,
    "LSTM": lambda: recurrent(layers.LSTM),
    "GRU": lambda: recurrent(layers.GRU),
}


class Peer:
    def build(self, network, path):
        NETWORKS[network]().save(path)

    def load(self, path, output, data, lengths, result):
        """Get ready to evaluate one output, and save its value."""
        model = cntk.load_model(path)
        self.model = cntk.combine([variable for variable in model.outputs if variable.uid == output])
        (argument,) = self.model.arguments
        value = np.load(data)
        if lengths:
            value = np.split(value, np.cumsum(lengths)[:-1])
        if argument.is_sparse:
            value = [scipy.sparse.csr_matrix(steps) for steps in value]
        self.inputs = {argument: value}
        found = self.model.eval(self.inputs)
        np.save(result, np.concatenate(found) if lengths else found)

    def time(self, calls):
        self.model.eval(self.inputs)
        seconds = []
        for _ in range(calls):
            started = time.perf_counter()
            self.model.eval(self.inputs)
            seconds.append(time.perf_counter() - started)
        return seconds


if __name__ == "__main__":
    cntk.cntk_py.set_max_num_cputhreads(int(sys.argv[1]))
    peer = Peer()
    for line in sys.stdin:
        command, arguments = json.loads(line)
        print("answer", json.dumps(getattr(peer, command)(**arguments)), flush=True)
