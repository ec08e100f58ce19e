import json

import jsonschema
import pytest

import graphmill_engine as gm
from json_documents import dense, every_feature

CNTK_OPS = """
    Negate Sigmoid Tanh ReLU Exp Log Sqrt Floor Abs Reciprocal Softmax Hardmax TransposeAxes Where Slice Dropout
    Reshape Pooling SumAll Plus Minus ElementTimes Equal NotEqual Less LessEqual Greater GreaterEqual PackedIndex
    GatherPacked ScatterPacked Times TransposeTimes Convolution SquaredError CrossEntropyWithSoftmax
    ClassificationError PastValue FutureValue ReduceElements BatchNormalization Clip Select Splice Combine
    RandomSample RandomSampleInclusionFrequency ROIPooling Logistic OptimizedRNNStack ReconcileDynamicAxis
    LogSoftmax LogPlus CosDistance Sin Cos Pass Block Unpooling LambdaRank NDCG EditDistanceError NoOp LabelsToGraph
    StopGradient ELU ForwardBackward CosDistanceWithNegativeSamples OneHot Pow ToSequence ToSequenceLike
    UnpackSequence Assign Gather StableSigmoid RandomDistribution Sinh Cosh UnpackBatch ToBatch Asin Acos Pad Crop
    Atanh Asinh TopK Squeeze ConstantOp LatticeSequenceWithSoftmax Cast EyeLikeOp CustomProxyOp StraightThrough Tan
    Atan ConvolutionSequenceShape
"""
CNTK_ATTRIBUTES = """
    axis axisVec axis1 axis2 allowDuplicates numSamples dropoutRate newShape beginAxis endAxis outputRank
    inferInputRankToMap offset strides dilation sharing autoPadding sequential lowerPad upperPad ceilOutDim
    includePad transpose outputShape maxTempMemSizeInSamples roiOutputShape poolingType poolingWindowShape spatial
    normalizationTimeConstant blendTimeConstant epsilon useCuDNNEngine disableRegularization newDataType
    newDynamicAxes newSequenceAxisLengthScalingFactor newSequenceAxisLengthAdditiveFactor beginIndex beginIndexVec
    endIndex endIndexVec reductionOpName reductionKeepDimensions bidirectional numLayers hiddenSize recurrentOp
    rngSeed rngOffset unpoolingWindowShape SubstitutionPenalty DeletionPenalty InsertionPenalty SquashInputs
    TokensToIgnore DelayConstraint BlankTokenId PhonePath SymListPath StateListPath TransProbPath LatticeConfigPath
    HSmoothingWeight FrameDropThresh DoReferenceAlign SeqGammarUsesMBR SeqGammarAMF SeqGammarLMF SeqGammarBMMIFactor
    SeqGammarWordPen numClass oneHotOutputSparse OutputSparse onehotAxis sequenceAxis sequenceUnpackPaddingValue
    sequenceUnpackSuppressMaskOutput randomDistributionType randomDistributionArgs spatialScale sliceStrides
    sliceStridesVec paddingHead paddingFoot paddingMode paddingConstantValue alpha beta gamma kernelShape bias
    depthRadius blockSize customAttributes numItems fillValue useStatsAcrossChannels doVarianceScaling groups
    customOp transA transB
"""
CNTK_REDUCTIONS = "Sum LogSum Mean Max Min Prod All Any Argmax Argmin"
CATALOGUE = {op["name"]: op for op in gm.op_catalogue()}


def test_every_op_of_cntk_is_declared():
    assert len(set(CNTK_OPS.split())) == 98
    assert set(CNTK_OPS.split()) - CATALOGUE.keys() == set()


def test_every_attribute_of_cntk_belongs_to_an_op():
    declared = {attribute["name"] for op in CATALOGUE.values() for attribute in op["attributes"]}
    assert len(set(CNTK_ATTRIBUTES.split())) == 103
    assert set(CNTK_ATTRIBUTES.split()) - declared == set()


def test_every_reduction_of_cntk_is_offered():
    attributes = {attribute["name"]: attribute for attribute in CATALOGUE["ReduceElements"]["attributes"]}
    assert set(attributes["reductionOpName"]["schema"]["enum"]) == set(CNTK_REDUCTIONS.split())


def test_the_catalogue_is_strict_json_and_describes_everything():
    assert json.loads(json.dumps(CATALOGUE, allow_nan=False)) == CATALOGUE
    for op in CATALOGUE.values():
        assert op["description"] and all(attribute["description"] for attribute in op["attributes"]), op["name"]
        for attribute in op["attributes"]:
            if attribute["default"] is not None:
                jsonschema.Draft202012Validator(attribute["schema"]).validate(attribute["default"])


def test_an_entry_has_operands_attributes_and_outputs():
    assert CATALOGUE["Splice"]["operands"] == [{"name": "x", "optional": False, "repeated": True}]
    assert CATALOGUE["Dense"]["operands"][-1] == {"name": "bias", "optional": True, "repeated": False}
    assert CATALOGUE["TopK"]["outputs"] == ["values", "indices"]
    described = {
        item["name"]: (item["required"], item["default"], item["inert"]) for item in CATALOGUE["TopK"]["attributes"]
    }
    assert described == {
        "numItems": (True, None, False),
        "axis": (False, -1, False),
        "customAttributes": (False, None, True),
    }


@pytest.fixture(scope="module")
def validator():
    return jsonschema.Draft202012Validator(json.loads(json.dumps(gm.graph_schema(), allow_nan=False)))


def test_the_schema_accepts_what_is_read_and_written(validator, tmp_path):
    validator.check_schema(validator.schema)
    validator.validate(every_feature())
    gm.load(every_feature()).save(tmp_path / "graph.json")
    validator.validate(json.loads((tmp_path / "graph.json").read_text()))


@pytest.mark.parametrize(
    "node",
    [
        {"op": "Pluss", "inputs": ["x", "x"]},
        {"op": "Plus", "inputs": ["x"]},
        {"op": "Plus"},
        {"op": "Plus", "inputs": ["x", "x"], "attributes": {"axis": 1}},
        {"op": "TopK", "inputs": ["x"]},
        {"op": "TopK", "inputs": ["x"], "attributes": {"numItems": 0}},
        {"op": "Abs", "inputs": ["x"], "colour": "red"},
    ],
)
def test_the_schema_and_the_reader_refuse_the_same_nodes(validator, node):
    document = dense()
    document["nodes"].append({"name": "bad", **node})
    assert not validator.is_valid(document)
    with pytest.raises(gm.ModelError, match="'bad'"):
        gm.load(document)
