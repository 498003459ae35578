"""The inputs whose values a compiler needs, by op type and by the input's name in its OpDef."""

_OPS_BY_INPUTS = {
    "axis": "ConcatV2 Cumprod Cumsum CumulativeLogsumexp GatherV2 ReverseV2",
    "block_shape crops": "BatchToSpaceND",
    "block_shape paddings": "SpaceToBatchND",
    "begin end strides": "ResourceStridedSliceAssign StridedSlice TensorStridedSliceUpdate",
    "begin size": "Slice",
    "concat_dim": "Concat",
    "concat_dim shape": "ConcatOffset",
    "crop_size": "CropAndResize",
    "crops": "BatchToSpace",
    "depth": "OneHot",
    "dim": "ExpandDims",
    "dimension": "ArgMax ArgMin",
    "dims": "Fill Reverse",
    "element_shape max_num_elements": "EmptyTensorList",
    "element_shape num_elements": "TensorListReserve",
    "fft_length": "IRFFT IRFFT2D IRFFT3D RFFT RFFT2D RFFT3D",
    "filter_sizes": """Conv2DBackpropFilter Conv3DBackpropFilterV2
        DepthwiseConv2dNativeBackpropFilter""",
    "indices": "DynamicStitch ParallelDynamicStitch",
    "input_sizes": "Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput",
    "k": "InTopKV2 MatrixDiagPartV2 MatrixDiagPartV3 MatrixSetDiagV2 MatrixSetDiagV3 TopKV2",
    "k num_rows num_cols": "MatrixDiagV2 MatrixDiagV3",
    "ksize strides": "MaxPoolGradV2 MaxPoolV2",
    "multiples": "Tile",
    "num": "LinSpace",
    "num_samples": "Multinomial StatelessMultinomial",
    "num_segments": "UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentProd UnsortedSegmentSum",
    "orig_input_shape": "AvgPool3DGrad AvgPoolGrad",
    "output_shape": "SparseToDense",
    "paddings": "MirrorPad MirrorPadGrad Pad PadV2 SpaceToBatch",
    "perm": "ConjugateTranspose Transpose",
    "reduction_indices": "All Any EuclideanNorm Max Mean Min Prod Sum",
    "s0 s1": "BroadcastArgs BroadcastGradientArgs",
    "shape": """BroadcastTo Empty ParameterizedTruncatedNormal RandomGamma RandomPoissonV2
        RandomStandardNormal RandomUniform RandomUniformInt Reshape ScatterNd
        StatelessRandomNormal StatelessRandomNormalV2 StatelessRandomUniform
        StatelessRandomUniformInt StatelessRandomUniformIntV2 StatelessRandomUniformV2
        StatelessTruncatedNormal StatelessTruncatedNormalV2 TruncatedNormal""",
    "shape begin end strides": "StridedSliceGrad",
    "size": "DenseBincount ResizeArea ResizeBicubic ResizeBilinear ResizeNearestNeighbor",
    "size_splits split_dim": "SplitV",
    "split_dim": "Split",
    "start limit delta": "Range",
}

STATIC_INPUTS = {
    op: tuple(inputs.split()) for inputs, ops in _OPS_BY_INPUTS.items() for op in ops.split()
}
