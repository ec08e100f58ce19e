"""Sound files, their windows and their spectrograms."""

import base64

import numpy as np
import pytest
from scipy import signal

import graphmill_engine as gm
from decoder_folders import sound_file


def program(op, declared, device="numpy", limits=None, **attributes):
    node = {"name": "y", "op": op, "inputs": ["x"], "attributes": attributes}
    graph = gm.load({"version": 1, "inputs": [{"name": "x", **declared}], "nodes": [node], "outputs": ["y"]})
    return gm.compile(graph, device, limits=limits)


def decode(*files, **settings):
    return program("DecodeAudio", {"shape": [], "dtype": "string"}, **settings).run({"x": list(files)})["y"]


def tone(rate, seconds=2):
    return np.sin(2 * np.pi * 440 * np.arange(rate * seconds) / rate) / 4


@pytest.mark.parametrize(("rate", "format"), [(16_000, "WAV"), (44_100, "FLAC"), (8000, "AIFF")])
def test_any_rate_and_number_of_channels(rate, format):
    file = sound_file(tone(rate)[:, None] * [3, 0, 0], rate, format, "PCM_16")
    for samples in decode(file, base64.b64encode(file).decode()):
        assert len(samples) == 32_000
        np.testing.assert_allclose(samples[500:-500], tone(16_000)[500:-500], atol=1e-4)


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (b"\xff not a sound", "Expected a sound file"),
        ("", "Expected a sound file"),
        (sound_file([0.0, np.inf], 16_000), "not finite"),
        (sound_file([0.0], 1), "samples a second"),
    ],
    ids=["other bytes", "nothing", "infinite", "slow"],
)
def test_bad_files(file, message):
    with pytest.raises(gm.InputError, match=message):
        decode(file)


def test_a_small_file_of_a_long_sound_meets_the_memory_limit():
    with pytest.raises(gm.LimitError, match="samples"):
        decode(sound_file(np.zeros(500_000), 16_000, "FLAC", "PCM_16"), limits=gm.Limits(memory=1 << 20))


def test_windows_keep_every_sample_and_end_in_pauses():
    clip = np.random.default_rng(0).uniform(1, 2, 7000).astype("f4")
    clip[2700:2720] = clip[5500:5520] = 0.01
    declared = {"shape": [], "dynamicAxes": ["batch", "sequence"]}
    long, whole = program("SplitAudio", declared, windowLength=3000).run({"x": [clip, clip[:3000]]})["y"]
    assert np.count_nonzero(long, axis=1).tolist() == [2710, 2800, 1490]
    np.testing.assert_array_equal(long[long != 0], clip)
    np.testing.assert_array_equal(whole, [clip[:3000]])


@pytest.mark.parametrize("device", ["numpy", "cpu"])
def test_a_spectrogram_against_the_fast_transform(device):
    x = np.random.default_rng(0).normal(size=(2, 1000)) * np.logspace(0, -3, 1000) * [[1], [50]]
    settings = {"sampleRate": 1800, "frameLength": 64, "hopLength": 25, "bands": 8, "dynamicRange": 4}
    found = program("LogMelSpectrogram", {"shape": [None]}, device, **settings).run({"x": x})["y"]
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (32, 32)], "reflect"), 64, 1)[:, :-1:25]
    power = np.abs(np.fft.rfft(frames * signal.get_window("hann", 64))) ** 2
    # Below 1 kHz the scale is even, so the bands are 100 Hz apart.
    filters = (1 - np.abs(np.fft.rfftfreq(64, 1 / 1800)[:, None] / 100 - np.arange(1, 9))).clip(0) / 100
    levels = np.log10(power @ filters).swapaxes(1, 2)
    np.testing.assert_allclose(found, np.maximum(levels, levels.max((1, 2), keepdims=True) - 4), atol=1e-4)
