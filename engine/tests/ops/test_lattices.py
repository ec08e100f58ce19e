"""The lattice criterion, against a sum over every path."""

import json
import struct

import numpy as np
import pytest

import graphmill_engine as gm
from cntk_files import BATCH, SEQUENCE, ModelFile
from data_samples import htk
from graphmill_engine.support.folders import Folder
from lattice_files import (
    LISTS,
    SENONES,
    Edge,
    Lattice,
    as_floats,
    best_states,
    by_every_path,
    criterion,
    criterion_document,
    random_inputs,
    random_lattice,
)
from v1_files import V1File, pack, text

RANDOM = np.random.default_rng(5)
LATTICES = [random_lattice(RANDOM, words) for words in (3, 1, 2)]
INPUTS = random_inputs(RANDOM, LATTICES)
SMALL = Lattice(
    [0, 3, 7, 7],
    [
        Edge(0, 1, -1, (("sil", 3),)),
        Edge(0, 1, -0.5, (("a", 3), ("sp", 0))),
        Edge(0, 2, -2, (("c", 2), ("b", 5))),
        Edge(1, 2, -0.25, (("b", 3), ("sp", 1))),
        Edge(2, 3, 0, ()),
    ],
)
SCORES = np.sin(np.arange(7 * SENONES, dtype="f4")).reshape(7, -1) * 3
SMALL_INPUTS = {
    "labels": [np.eye(SENONES, dtype="f4")[[7, 8, 9, 3, 1, 4, 4]]],
    "prediction": [SCORES],
    "likelihoods": [SCORES],
    "lattice": [as_floats(SMALL.content())],
}
NAMES = {
    "scale": "SeqGammarAMF",
    "language": "SeqGammarLMF",
    "penalty": "SeqGammarWordPen",
    "boost": "SeqGammarBMMIFactor",
}
SCALES = {"scale": 2, "language": 3, "penalty": -1.5}
PATHS = {
    "SymListPath": "D:\\speech\\symbols.txt",
    "PhonePath": "/etc/phones.txt",
    "StateListPath": "../../states.txt",
    "TransProbPath": "transitions.txt",
}


def value_and_gradient(program, inputs, wrt="prediction"):
    result = program.evaluate(gm.Request(inputs, gradients=gm.Gradients("loss", [wrt])))
    return result.outputs["loss"], np.concatenate(result.gradients[wrt])


def softmax(scores):
    return np.exp(scores) / np.exp(scores).sum(1, keepdims=True)


def utterances(lattices=LATTICES, inputs=INPUTS):
    for lattice, likelihoods, labels in zip(lattices, inputs["likelihoods"], inputs["labels"], strict=True):
        yield lattice, likelihoods.astype(float), labels.argmax(1)


def named(settings):
    return {NAMES[name]: value for name, value in settings.items()}


@pytest.mark.parametrize(
    ("device", "settings", "smoothing", "least"),
    [("cpu", {}, None, None), ("numpy", SCALES, 0.7, 0), ("numpy", {**SCALES, "boost": 0.8}, 1, 0.05)],
)
def test_mmi(device, settings, smoothing, least):
    program = criterion(device, HSmoothingWeight=smoothing, FrameDropThresh=least, **named(settings))
    value, gradient = value_and_gradient(program, INPUTS)
    expected, posteriors = 0, []
    for lattice, likelihoods, reference in utterances():
        total, _, posterior = by_every_path(lattice, likelihoods, reference, **settings)
        expected += likelihoods[np.arange(len(reference)), reference].sum() / settings.get("scale", 14) - total
        posteriors.append(posterior)
    labels, prediction, posteriors = map(np.concatenate, (INPUTS["labels"], INPUTS["prediction"], posteriors))
    smoothing, least = smoothing or 0.95, 1e-10 if least is None else least
    kept = (posteriors * labels).sum(1, keepdims=True) >= least
    assert kept.any() and kept.all() == (least == 0)
    np.testing.assert_allclose([value, program.run(INPUTS)["loss"]], expected, 1e-6)
    slopes = smoothing * posteriors + (1 - smoothing) * softmax(prediction) - labels
    np.testing.assert_allclose(gradient, slopes * kept, atol=1e-6)


@pytest.mark.parametrize("boost", [0, 0.8])
def test_smbr_descends_towards_more_correct_frames(boost):
    settings = {**SCALES, "boost": boost}
    program = criterion(
        dtype="float64", SeqGammarUsesMBR=True, HSmoothingWeight=0.75, FrameDropThresh=0, **named(settings)
    )
    value, gradient = value_and_gradient(program, INPUTS)
    labels, prediction = np.concatenate(INPUTS["labels"]), np.concatenate(INPUTS["prediction"]).astype(float)
    direction, expected, slope, start = np.random.default_rng(0).normal(size=labels.shape), 0, 0, 0
    for lattice, likelihoods, reference in utterances():
        change, start = 1e-5 * direction[start : start + len(reference)], start + len(reference)
        below, above = (by_every_path(lattice, likelihoods + way * change, reference, **settings)[1] for way in (-1, 1))
        expected += likelihoods[np.arange(len(reference)), reference].sum() / 2 - (below + above) / 2
        slope += (above - below) / 2e-5
    of_lattice = (gradient - 0.25 * (softmax(prediction) - labels)) / 0.75
    assert abs(slope) > 0.01
    np.testing.assert_allclose([value, (of_lattice * direction).sum()], [expected, -slope], 1e-6)


def test_smbr_drops_frames_by_their_posteriors_too():
    posteriors = by_every_path(*next(utterances([SMALL], SMALL_INPUTS)))[2]
    _, gradient = value_and_gradient(criterion(SeqGammarUsesMBR=True, FrameDropThresh=0.5), SMALL_INPUTS)
    kept = (posteriors * SMALL_INPUTS["labels"][0]).sum(1) >= 0.5
    assert 0 < kept.sum() < len(kept) and gradient.any(1).tolist() == kept.tolist()


def test_the_other_operands_gradients():
    _, of_labels = value_and_gradient(criterion(), INPUTS, "labels")
    np.testing.assert_allclose(of_labels, -np.log(softmax(np.concatenate(INPUTS["prediction"]))), atol=1e-5)
    assert not value_and_gradient(criterion(), INPUTS, "likelihoods")[1].any()


@pytest.mark.parametrize("smbr", [False, True])
def test_the_reference_is_aligned_again_inside_its_phones(smbr):
    """Senone 1 belongs to both a and b, and 8 to both sil and sp."""
    units = ("sil", 4), ("a", 5), ("sp", 1), ("b", 5), ("c", 3), ("c", 2)
    reference = np.array([7, 8, 8, 9, 0, 0, 0, 1, 2, 8, 3, 1, 4, 4, 4, 5, 5, 6, 5, 6])
    lattice = Lattice([0, 20], [Edge(0, 1, -1, units), Edge(0, 1, 0, (("a", 5),) * 4)])
    inputs = random_inputs(np.random.default_rng(2), [lattice])
    likelihoods = inputs["likelihoods"][0]
    better = best_states(likelihoods, units)[1]
    assert (better != reference).sum() > 2
    (value, gradient), (plain_value, plain_gradient) = (
        value_and_gradient(
            criterion(DoReferenceAlign=again, SeqGammarUsesMBR=smbr), inputs | {"labels": [np.eye(SENONES)[labels]]}
        )
        for again, labels in ((True, reference), (False, better))
    )
    np.testing.assert_allclose(gradient, plain_gradient, atol=1e-7)
    # As in CNTK's source, the value's first term keeps the labels that were given.
    gain = (likelihoods[np.arange(20), better] - likelihoods[np.arange(20), reference]).sum() / 14
    np.testing.assert_allclose(value, plain_value - gain, atol=1e-5)


@pytest.mark.parametrize(("senones", "cause"), [([7, 8, 9, 0, 2, 2, 2], "at frame 4"), ([0] * 7, "middle of a phone")])
def test_labels_that_no_phones_explain_cannot_be_aligned(senones, cause):
    with pytest.raises(gm.InputError, match=cause):
        criterion(DoReferenceAlign=True).run(SMALL_INPUTS | {"labels": [np.eye(SENONES)[senones]]})


@pytest.mark.parametrize(
    ("settings", "recorded"),
    [({}, 0.8442627), (named(SCALES), 6.653242), ({**named(SCALES), "SeqGammarUsesMBR": True}, -2.531704)],
)
def test_values_that_cntk_gave(settings, recorded):
    np.testing.assert_allclose(criterion(**settings).run(SMALL_INPUTS)["loss"], recorded, 1e-5)


def test_an_edge_whose_phone_is_too_short_is_never_taken():
    more = SMALL._replace(edges=[Edge(0, 1, 5, (("a", 2), ("sp", 1))), *SMALL.edges])
    found = value_and_gradient(criterion(), SMALL_INPUTS | {"lattice": [as_floats(more.content())]})
    np.testing.assert_equal(found, value_and_gradient(criterion(), SMALL_INPUTS))


def test_the_ways_in_which_a_lattice_may_come():
    content, expected = SMALL.content(), criterion().run(SMALL_INPUTS)["loss"]
    shuffled = SMALL._replace(edges=[*SMALL.edges[-2::-1], SMALL.edges[-1]]).content(acoustic_scores=True)
    for other in content[2:], content + b"LA", shuffled:
        assert criterion().run(SMALL_INPUTS | {"lattice": [as_floats(other)]})["loss"] == pytest.approx(expected)
    as_bytes = {"lattice": [[[byte] for byte in content]]}
    assert criterion(lattice_type="uint8").run(SMALL_INPUTS | as_bytes)["loss"] == expected


@pytest.mark.parametrize("device", ["cpu", "numpy"])
def test_bytes_that_look_like_nan_arrive_unchanged(device):
    """An edge into node 2040 has the bits of a signalling NaN."""
    words = [Edge(1, 2040, -1, (("b", 4),)), Edge(0, 1, -1, (("a", 3),))]
    large, small = Lattice([0] + [3] * 2039 + [7], words), Lattice([0, 3, 7], [words[0]._replace(end=2), words[1]])
    assert np.isnan(as_floats(large.content()[2:])).any()
    found = [
        criterion(device).run(SMALL_INPUTS | {"lattice": [as_floats(x.content()[2:])]})["loss"] for x in (large, small)
    ]
    assert found[0] == found[1]


def with_edge(*edge):
    return SMALL._replace(edges=[Edge(*edge), *SMALL.edges]).content()


def patched(after, offset, layout, *values):
    content = bytearray(SMALL.content())
    struct.pack_into(layout, content, content.index(after) + offset, *values)
    return bytes(content)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (bytes(8), "expected the tag 'LAT '"),
        (SMALL.content()[:-20], "bytes for ALNS, but only"),
        (patched(b"LAT ", 4, "<I", 1), "expected version 2"),
        (patched(b"NODS", 4, "<I", 2**31), "NODS has 2147483648 entries, but the header says 4"),
        (patched(b"NODS", 10, "<H", 9), "times must run from 0 to its 7 frames"),
        (patched(b"EDGS", 13, "<H", 999), "points outside"),
        (patched(b"ALNS", 15, "<B", 0), "marked as its last"),
        (patched(b"ALNS", 15, "<B", 0xC0), "unused bit"),
        (patched(b"ALNS", 12, "<H", 77), "symbol 77"),
        (patched(b"END ", 0, "<I", 0), "expected the tag 'END '"),
        (with_edge(0, 9, 0, (("a", 3),)), "edge 0 names a node beyond"),
        (with_edge(2, 1, 0, (("a", 3),)), "edge 0 goes back in time"),
        (with_edge(1, 1, 0, (("sp", 0),)), "edge 0 takes no time"),
        (with_edge(0, 1, 0, (("a", 4),)), "from frame 0 to 3 has phones of 4 frames"),
        (with_edge(0, 1, 0, (("c", 2),)), "from frame 0 to 3 has phones of 2 frames"),
        (with_edge(0, 1, np.nan, (("a", 3),)), "not a number"),
        (SMALL._replace(edges=SMALL.edges[:2]).content(), "no path"),
        (LATTICES[0].content(), "it has 7 frames, but its lattice has"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_lattice(content, cause):
    inputs = {name: [*sequences, *sequences] for name, sequences in SMALL_INPUTS.items()}
    with pytest.raises(gm.InputError, match=f"equence 1 .*{cause}"):
        criterion().run(inputs | {"lattice": [*SMALL_INPUTS["lattice"], as_floats(content)]})


@pytest.mark.parametrize(
    ("name", "line", "cause"),
    [
        ("phones", "d plain s0 s1 s99", "line 7: 's99' is not in the list of states"),
        ("phones", "d other s0", "'other' is not in the list of transitions"),
        ("phones", "d plain s0", "has 1 states, but its transition matrix has 3"),
        ("phones", "a pause s0", "listed twice"),
        ("transitions", "long 4 1", "from 1 to 3"),
        ("transitions", "t 1 1 0 1", "expected 4 probabilities, but got 3"),
        ("transitions", "t 1 1 0 1 -1", "expected a probability"),
        ("symbols", "a b", "different models"),
        ("symbols", "a", "after the pairs"),
    ],
)
def test_a_damaged_list_stops_only_the_criterion(name, line, cause):
    program = criterion(lists={**LISTS, name: LISTS[name] + line})
    assert len(program.run(SMALL_INPUTS, ["prediction"])["prediction"]) == 1
    with pytest.raises(gm.ModelError, match=f"'loss'.*list of {name}.*{cause}"):
        program.run(SMALL_INPUTS)


def test_settings_and_sizes_that_cannot_work():
    with pytest.raises(gm.ModelError, match="positive SeqGammarAMF"):
        criterion(SeqGammarAMF=0)
    with pytest.raises(gm.ModelError, match="11 states, but the labels have only 10"):
        criterion(lists={**LISTS, "states": LISTS["states"] + "s10"}).run(SMALL_INPUTS)


def save_lists(folder):
    folder.mkdir(exist_ok=True)
    for name, lines in LISTS.items():
        (folder / f"{name}.txt").write_text(lines, newline="\r\n")


def save_model(path, **attributes):
    path.write_text(json.dumps(criterion_document(**{**PATHS, **attributes})))


def evaluated(source):
    return gm.compile(gm.load(source), "numpy").run(SMALL_INPUTS)["loss"]


def test_lists_are_found_by_base_name_and_stay_with_the_graph(tmp_path):
    expected = criterion().run(SMALL_INPUTS)["loss"]
    save_model(tmp_path / "model.json")
    save_lists(tmp_path / "lists")
    stored = Folder(Folder(tmp_path).listed())
    assert evaluated(tmp_path) == evaluated(tmp_path / "model.json") == evaluated(stored) == expected
    assert len(stored.opened) == 5
    gm.load(tmp_path).save(tmp_path / "saved.json")
    assert evaluated((tmp_path / "saved.json").read_bytes()) == expected


def test_a_configuration_file_replaces_the_paths(tmp_path):
    save_model(tmp_path / "model.json", PhonePath="gone.txt", LatticeConfigPath="/old/LatticeNode.config")
    save_lists(tmp_path)
    (tmp_path / "LatticeNode.config").write_text("".join(f"/new/{name}.txt\n" for name in LISTS))
    assert evaluated(tmp_path) == criterion().run(SMALL_INPUTS)["loss"]


def test_no_path_in_a_model_is_followed(tmp_path):
    save_lists(tmp_path)
    (tmp_path / "model").mkdir()
    paths = {"SymListPath": "../symbols.txt", "PhonePath": str(tmp_path / "phones.txt"), "StateListPath": ".."}
    save_model(tmp_path / "model" / "model.json", **paths)
    with pytest.raises(gm.UnsupportedError, match=r"lacks its lists of symbols \(symbols.txt\), phones \(phones.txt\)"):
        evaluated(tmp_path / "model")


def test_a_cntk_model_takes_its_lists_from_its_folder(tmp_path):
    file = ModelFile()
    file.add("LatticeSequenceWithSoftmax", "Loss1", *[file.input("x", SENONES, axes=(SEQUENCE, BATCH))] * 4, **PATHS)
    (tmp_path / "speech.model").write_bytes(file.content())
    save_lists(tmp_path)
    assert gm.load(tmp_path).functions[0].attributes["lists"] == LISTS


def test_a_v1_model(tmp_path):
    file = V1File(31)
    file.add("DynamicAxis", "bytes")
    for name in "labels", "prediction", "likelihoods":
        file.input(name, SENONES)
    file.input("lattice", 1, axis="bytes")
    stored = b"".join(map(text, [*PATHS.values(), ""])) + pack("6d2?", 1e-10, 0.95, 2, 3, -1.5, 0, True, False)
    file.add("LatticeSequenceWithSoftmax", "loss", *SMALL_INPUTS, stored=stored)
    (tmp_path / "speech.dnn").write_bytes(file.content("loss"))
    save_lists(tmp_path)
    assert evaluated(tmp_path) == criterion(SeqGammarUsesMBR=True, **named(SCALES)).run(SMALL_INPUTS)["loss"]


def test_the_criterion_is_summed_over_a_data_set(tmp_path):
    archive, table, script, labels = b"", "", "", b"MLF\2\0"
    for key, (lattice, likelihoods, reference) in zip("abc", utterances(), strict=True):
        table, archive = f"{key}=all.lats[{len(archive)}]\n{table}", archive + lattice.content()
        script += f"{key}.mfc={key}.htk[0,{len(reference) - 1}]\n"
        (tmp_path / f"{key}.htk").write_bytes(htk(likelihoods))
        labels += struct.pack("<H1sIH", 1, key.encode(), len(reference), len(reference))
        labels += b"".join(struct.pack("<2H", senone, 1) for senone in reference)
    for name, content in {
        "all.lats": archive,
        "all.toc": table.encode(),
        "f.scp": script.encode(),
        "l": labels,
    }.items():
        (tmp_path / name).write_bytes(content)
    bind = {"prediction": "features", "likelihoods": "features"}
    summary = gm.data.evaluate(criterion_document(lists=LISTS), ["f.scp", "l", "all.toc"], root=tmp_path, bind=bind)
    np.testing.assert_allclose(summary.reductions["loss"], criterion().run(INPUTS)["loss"], 1e-6)
    assert summary.samples == sum(lattice.times[-1] for lattice in LATTICES)
