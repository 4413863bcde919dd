# Every built-in op: signature, shape rule, gradient and kernel keys. See docs/spec.md.
# After an edit, run `python -m codegen` from the repository root.

- op : lerp
  doc : >-
    Interpolate linearly from x to y: x + weight * (y - x).
    On finite inputs the result is exactly x at weight 0, y at weight 1, and x where x equals y.
  args : (Tensor x, Tensor y, Tensor weight)
  output : Tensor(out)
  infer_meta : {func : ElementwiseInferMeta}
  kernel : {func : lerp, data_type : x}
  register :
    - backend : [CPU, GPU]
      layout : STRIDED
      dtypes : &floats [float16, bfloat16, float32, float64]
      impl : "minphi.kernels.formulas:lerp"
  inplace : (x -> out)
  backward : [lerp_grad, lerp_weight_grad]

- backward_op : lerp_grad
  doc : Gradients of lerp for x and y.
  forward : lerp (Tensor x, Tensor y, Tensor weight) -> Tensor(out)
  args : (Tensor x, Tensor y, Tensor weight, Tensor out, Tensor out_grad)
  output : Tensor(x_grad), Tensor(y_grad)
  infer_meta : {func : GeneralBinaryGradInferMeta, param : [x, y]}
  kernel : {func : lerp_grad, data_type : out_grad}
  register :
    - {backend : [CPU, GPU], layout : STRIDED, dtypes : *floats, impl : "minphi.kernels.formulas:lerp_grad"}
  no_need_buffer : x, y, out

- backward_op : lerp_weight_grad
  doc : Gradient of lerp for weight.
  forward : lerp (Tensor x, Tensor y, Tensor weight) -> Tensor(out)
  args : (Tensor x, Tensor y, Tensor weight, Tensor out_grad)
  output : Tensor(weight_grad)
  infer_meta : {func : GeneralUnaryGradInferMeta, param : [weight]}
  kernel : {func : lerp_weight_grad, data_type : out_grad}
  register :
    - {backend : [CPU, GPU], layout : STRIDED, dtypes : *floats, impl : "minphi.kernels.formulas:lerp_weight_grad"}
  no_need_buffer : weight

- op : kthvalue
  doc : >-
    The k-th smallest value along an axis, and its int64 index. k counts from 1 and NaN sorts last.
    The index is entry k-1 of a stable argsort.
  args : (Tensor x, int64_t k, int axis = -1, bool keepdim = false)
  output : Tensor(out), Tensor(indices)
  result : [values, indices]
  infer_meta : {func : KthvalueInferMeta}
  kernel : {func : kthvalue, data_type : x}
  register :
    - name : quickselect
      backend : CPU
      layout : STRIDED
      dtypes : &ordered [float16, bfloat16, float32, float64, int8, int16, int32, int64, uint8, uint16, uint32, uint64]
      impl : "minphi.kernels.cpu.select.launch:quickselect"
    - {name : network, backend : CPU, layout : STRIDED, dtypes : *ordered, impl : "minphi.kernels.cpu.select.launch:network"}
    - {name : bracket, backend : CPU, layout : STRIDED, dtypes : *ordered, impl : "minphi.kernels.cpu.select.launch:bracket"}
    - {name : block, backend : GPU, layout : STRIDED, dtypes : *ordered, impl : "minphi.kernels.cuda.select.launch:block"}
    - {name : extreme, backend : GPU, layout : STRIDED, dtypes : *ordered, impl : "minphi.kernels.cuda.select.launch:kth_extreme"}
    - {name : network, backend : GPU, layout : STRIDED, dtypes : *ordered, impl : "minphi.kernels.cuda.select.launch:network"}
    - {name : shared, backend : GPU, layout : STRIDED, dtypes : *ordered, impl : "minphi.kernels.cuda.select.launch:shared"}
  backward : kthvalue_grad

- backward_op : kthvalue_grad
  doc : Gradient of kthvalue, which is out_grad where the position equals the index and 0 elsewhere.
  forward : kthvalue (Tensor x, int64_t k, int axis, bool keepdim) -> Tensor(out), Tensor(indices)
  args : (Tensor x, Tensor indices, Tensor out_grad, int64_t k, int axis = -1, bool keepdim = false)
  output : Tensor(x_grad)
  infer_meta : {func : KthvalueGradInferMeta}
  kernel : {func : kthvalue_grad, data_type : out_grad}
  register : &indexed_grads
    - {backend : CPU, layout : STRIDED, dtypes : *ordered, impl : "minphi.kernels.cpu.select.launch:indexed_grad"}
    - {backend : GPU, layout : STRIDED, dtypes : *ordered, impl : "minphi.kernels.cuda.select.launch:indexed_grad"}
  no_need_buffer : x

- op : add
  doc : x + y.
  args : (Tensor x, Tensor y)
  output : Tensor(out)
  infer_meta : {func : ElementwiseInferMeta}
  kernel : {func : add}
  register :
    - backend : [CPU, GPU]
      layout : STRIDED
      dtypes : &numbers [float16, bfloat16, float32, float64, int32, int64]
      impl : "minphi.kernels.formulas:add"
  inplace : (x -> out)
  backward : add_grad

- backward_op : add_grad
  doc : Gradient of add.
  forward : add (Tensor x, Tensor y) -> Tensor(out)
  args : (Tensor x, Tensor y, Tensor out_grad)
  output : Tensor(x_grad), Tensor(y_grad)
  infer_meta : {func : GeneralBinaryGradInferMeta, param : [x, y]}
  kernel : {func : add_grad, data_type : out_grad}
  register :
    - {backend : [CPU, GPU], layout : STRIDED, dtypes : *floats, impl : "minphi.kernels.formulas:add_grad"}
  no_need_buffer : x, y

- op : subtract
  doc : x - y.
  args : (Tensor x, Tensor y)
  output : Tensor(out)
  infer_meta : {func : ElementwiseInferMeta}
  kernel : {func : subtract}
  register :
    - {backend : [CPU, GPU], layout : STRIDED, dtypes : *numbers, impl : "minphi.kernels.formulas:subtract"}
  inplace : (x -> out)
  backward : subtract_grad

- backward_op : subtract_grad
  doc : Gradient of subtract.
  forward : subtract (Tensor x, Tensor y) -> Tensor(out)
  args : (Tensor x, Tensor y, Tensor out_grad)
  output : Tensor(x_grad), Tensor(y_grad)
  infer_meta : {func : GeneralBinaryGradInferMeta, param : [x, y]}
  kernel : {func : subtract_grad, data_type : out_grad}
  register :
    - {backend : [CPU, GPU], layout : STRIDED, dtypes : *floats, impl : "minphi.kernels.formulas:subtract_grad"}
  no_need_buffer : x, y

- op : multiply
  doc : x * y.
  args : (Tensor x, Tensor y)
  output : Tensor(out)
  infer_meta : {func : ElementwiseInferMeta}
  kernel : {func : multiply}
  register :
    - {backend : [CPU, GPU], layout : STRIDED, dtypes : *numbers, impl : "minphi.kernels.formulas:multiply"}
  inplace : (x -> out)
  backward : multiply_grad

- backward_op : multiply_grad
  doc : Gradient of multiply.
  forward : multiply (Tensor x, Tensor y) -> Tensor(out)
  args : (Tensor x, Tensor y, Tensor out_grad)
  output : Tensor(x_grad), Tensor(y_grad)
  infer_meta : {func : GeneralBinaryGradInferMeta, param : [x, y]}
  kernel : {func : multiply_grad, data_type : out_grad}
  register :
    - {backend : [CPU, GPU], layout : STRIDED, dtypes : *floats, impl : "minphi.kernels.formulas:multiply_grad"}

- op : divide
  doc : x / y. Division by zero follows IEEE 754.
  args : (Tensor x, Tensor y)
  output : Tensor(out)
  infer_meta : {func : ElementwiseInferMeta}
  kernel : {func : divide}
  register :
    - {backend : [CPU, GPU], layout : STRIDED, dtypes : *floats, impl : "minphi.kernels.formulas:divide"}
  inplace : (x -> out)
  backward : divide_grad

- backward_op : divide_grad
  doc : Gradient of divide.
  forward : divide (Tensor x, Tensor y) -> Tensor(out)
  args : (Tensor x, Tensor y, Tensor out, Tensor out_grad)
  output : Tensor(x_grad), Tensor(y_grad)
  infer_meta : {func : GeneralBinaryGradInferMeta, param : [x, y]}
  kernel : {func : divide_grad, data_type : out_grad}
  register :
    - {backend : [CPU, GPU], layout : STRIDED, dtypes : *floats, impl : "minphi.kernels.formulas:divide_grad"}
  no_need_buffer : out

- op : elementwise_pow
  doc : x to the power y.
  args : (Tensor x, Tensor y)
  output : Tensor(out)
  infer_meta : {func : ElementwiseInferMeta}
  kernel : {func : elementwise_pow}
  register :
    - {backend : [CPU, GPU], layout : STRIDED, dtypes : *floats, impl : "minphi.kernels.formulas:elementwise_pow"}
  backward : elementwise_pow_grad

- backward_op : elementwise_pow_grad
  doc : Gradient of elementwise_pow.
  forward : elementwise_pow (Tensor x, Tensor y) -> Tensor(out)
  args : (Tensor x, Tensor y, Tensor out_grad)
  output : Tensor(x_grad), Tensor(y_grad)
  infer_meta : {func : GeneralBinaryGradInferMeta, param : [x, y]}
  kernel : {func : elementwise_pow_grad, data_type : out_grad}
  register :
    - {backend : [CPU, GPU], layout : STRIDED, dtypes : *floats, impl : "minphi.kernels.formulas:elementwise_pow_grad"}

- op : maximum
  doc : The larger of x and y, or NaN if either is NaN.
  args : (Tensor x, Tensor y)
  output : Tensor(out)
  infer_meta : {func : ElementwiseInferMeta}
  kernel : {func : maximum}
  register :
    - {backend : [CPU, GPU], layout : STRIDED, dtypes : *numbers, impl : "minphi.kernels.formulas:maximum"}
  backward : maximum_grad

- backward_op : maximum_grad
  doc : Gradient of maximum. A tie splits it evenly.
  forward : maximum (Tensor x, Tensor y) -> Tensor(out)
  args : (Tensor x, Tensor y, Tensor out_grad)
  output : Tensor(x_grad), Tensor(y_grad)
  infer_meta : {func : GeneralBinaryGradInferMeta, param : [x, y]}
  kernel : {func : maximum_grad, data_type : out_grad}
  register :
    - {backend : [CPU, GPU], layout : STRIDED, dtypes : *floats, impl : "minphi.kernels.formulas:maximum_grad"}

- op : minimum
  doc : The smaller of x and y, or NaN if either is NaN.
  args : (Tensor x, Tensor y)
  output : Tensor(out)
  infer_meta : {func : ElementwiseInferMeta}
  kernel : {func : minimum}
  register :
    - {backend : [CPU, GPU], layout : STRIDED, dtypes : *numbers, impl : "minphi.kernels.formulas:minimum"}
  backward : minimum_grad

- backward_op : minimum_grad
  doc : Gradient of minimum. A tie splits it evenly.
  forward : minimum (Tensor x, Tensor y) -> Tensor(out)
  args : (Tensor x, Tensor y, Tensor out_grad)
  output : Tensor(x_grad), Tensor(y_grad)
  infer_meta : {func : GeneralBinaryGradInferMeta, param : [x, y]}
  kernel : {func : minimum_grad, data_type : out_grad}
  register :
    - {backend : [CPU, GPU], layout : STRIDED, dtypes : *floats, impl : "minphi.kernels.formulas:minimum_grad"}

- op : fmax
  doc : The larger of x and y, ignoring NaN.
  args : (Tensor x, Tensor y)
  output : Tensor(out)
  infer_meta : {func : ElementwiseInferMeta}
  kernel : {func : fmax}
  register :
    - {backend : [CPU, GPU], layout : STRIDED, dtypes : *numbers, impl : "minphi.kernels.formulas:fmax"}
  backward : fmax_grad

- backward_op : fmax_grad
  doc : Gradient of fmax. A tie goes to x.
  forward : fmax (Tensor x, Tensor y) -> Tensor(out)
  args : (Tensor x, Tensor y, Tensor out_grad)
  output : Tensor(x_grad), Tensor(y_grad)
  infer_meta : {func : GeneralBinaryGradInferMeta, param : [x, y]}
  kernel : {func : fmax_grad, data_type : out_grad}
  register :
    - {backend : [CPU, GPU], layout : STRIDED, dtypes : *floats, impl : "minphi.kernels.formulas:fmax_grad"}

- op : fmin
  doc : The smaller of x and y, ignoring NaN.
  args : (Tensor x, Tensor y)
  output : Tensor(out)
  infer_meta : {func : ElementwiseInferMeta}
  kernel : {func : fmin}
  register :
    - {backend : [CPU, GPU], layout : STRIDED, dtypes : *numbers, impl : "minphi.kernels.formulas:fmin"}
  backward : fmin_grad

- backward_op : fmin_grad
  doc : Gradient of fmin. A tie goes to x.
  forward : fmin (Tensor x, Tensor y) -> Tensor(out)
  args : (Tensor x, Tensor y, Tensor out_grad)
  output : Tensor(x_grad), Tensor(y_grad)
  infer_meta : {func : GeneralBinaryGradInferMeta, param : [x, y]}
  kernel : {func : fmin_grad, data_type : out_grad}
  register :
    - {backend : [CPU, GPU], layout : STRIDED, dtypes : *floats, impl : "minphi.kernels.formulas:fmin_grad"}

- op : abs
  doc : The absolute value of x.
  args : (Tensor x)
  output : Tensor(out)
  infer_meta : {func : ElementwiseInferMeta}
  kernel : {func : abs}
  register :
    - {backend : [CPU, GPU], layout : STRIDED, dtypes : *numbers, impl : "minphi.kernels.formulas:absolute"}
  backward : abs_grad

- backward_op : abs_grad
  doc : Gradient of abs, which is 0 at 0.
  forward : abs (Tensor x) -> Tensor(out)
  args : (Tensor x, Tensor out_grad)
  output : Tensor(x_grad)
  infer_meta : {func : GeneralUnaryGradInferMeta, param : [x]}
  kernel : {func : abs_grad, data_type : out_grad}
  register :
    - {backend : [CPU, GPU], layout : STRIDED, dtypes : *floats, impl : "minphi.kernels.formulas:absolute_grad"}

- op : sum
  doc : Sum over one axis or several; over all if axis is None or empty. Bools and integers give int64.
  args : (Tensor x, IntArray axis = none, bool keepdim = false)
  output : Tensor(out)
  infer_meta : {func : SumInferMeta}
  kernel : {func : sum, data_type : x}
  register :
    - backend : [CPU, GPU]
      layout : STRIDED
      dtypes : &all [float16, bfloat16, float32, float64, bool, int8, int16, int32, int64, uint8, uint16, uint32, uint64]
      impl : "minphi.kernels.formulas:total"
  backward : sum_grad

- backward_op : sum_grad
  doc : Gradient of sum, which is out_grad repeated along the summed axes.
  forward : sum (Tensor x, IntArray axis, bool keepdim) -> Tensor(out)
  args : (Tensor x, Tensor out_grad, IntArray axis = none, bool keepdim = false)
  output : Tensor(x_grad)
  infer_meta : {func : UnchangedInferMeta, param : [x]}
  kernel : {func : sum_grad, data_type : out_grad}
  register :
    - {backend : [CPU, GPU], layout : STRIDED, dtypes : *floats, impl : "minphi.kernels.formulas:total_grad"}
  no_need_buffer : x

- op : cast
  doc : A copy of x in another dtype. Float to integer truncates and saturates, and NaN gives 0.
  args : (Tensor x, DataType dtype)
  output : Tensor(out)
  infer_meta : {func : CastInferMeta}
  kernel : {func : cast, data_type : x}
  register :
    - {backend : [CPU, GPU], layout : STRIDED, dtypes : *all, impl : "minphi.kernels.formulas:cast"}
  backward : cast_grad

- backward_op : cast_grad
  doc : Gradient of cast, which is out_grad in x's dtype.
  forward : cast (Tensor x, DataType dtype) -> Tensor(out)
  args : (Tensor x, Tensor out_grad)
  output : Tensor(x_grad)
  infer_meta : {func : CastGradInferMeta}
  kernel : {func : cast_grad, data_type : out_grad}
  register :
    - {backend : [CPU, GPU], layout : STRIDED, dtypes : *all, impl : "minphi.kernels.formulas:cast_grad"}
  no_need_buffer : x

# The ops below have no `backward`, so their gradients are derived from their formulas.

- op : exp
  doc : e to the power x.
  args : (Tensor x)
  output : Tensor(out)
  infer_meta : {func : ElementwiseInferMeta}
  register :
    - {backend : [CPU, GPU], layout : STRIDED, dtypes : *floats, impl : "minphi.kernels.formulas:exp"}

- op : log
  doc : The natural logarithm of x.
  args : (Tensor x)
  output : Tensor(out)
  infer_meta : {func : ElementwiseInferMeta}
  register :
    - {backend : [CPU, GPU], layout : STRIDED, dtypes : *floats, impl : "minphi.kernels.formulas:log"}

- op : sqrt
  doc : The square root of x.
  args : (Tensor x)
  output : Tensor(out)
  infer_meta : {func : ElementwiseInferMeta}
  register :
    - {backend : [CPU, GPU], layout : STRIDED, dtypes : *floats, impl : "minphi.kernels.formulas:sqrt"}

- op : tanh
  doc : The hyperbolic tangent of x.
  args : (Tensor x)
  output : Tensor(out)
  infer_meta : {func : ElementwiseInferMeta}
  register :
    - {backend : [CPU, GPU], layout : STRIDED, dtypes : *floats, impl : "minphi.kernels.formulas:tanh"}

- op : sigmoid
  doc : 1 / (1 + exp(-x)).
  args : (Tensor x)
  output : Tensor(out)
  infer_meta : {func : ElementwiseInferMeta}
  register :
    - {backend : [CPU, GPU], layout : STRIDED, dtypes : *floats, impl : "minphi.kernels.formulas:sigmoid"}

- op : relu
  doc : x where it is positive or NaN, and 0 elsewhere. The gradient at 0 is 0.
  args : (Tensor x)
  output : Tensor(out)
  infer_meta : {func : ElementwiseInferMeta}
  register :
    - {backend : [CPU, GPU], layout : STRIDED, dtypes : *all, impl : "minphi.kernels.formulas:relu"}

- op : silu
  doc : x * sigmoid(x).
  args : (Tensor x)
  output : Tensor(out)
  infer_meta : {func : ElementwiseInferMeta}
  register :
    - {backend : [CPU, GPU], layout : STRIDED, dtypes : *floats, impl : "minphi.kernels.formulas:silu"}

- op : gelu
  doc : >-
    x times the standard normal distribution function of x, which `approximate` takes from tanh in
    place of erf.
  args : (Tensor x, bool approximate = false)
  output : Tensor(out)
  infer_meta : {func : ElementwiseInferMeta}
  register :
    - {backend : [CPU, GPU], layout : STRIDED, dtypes : *floats, impl : "minphi.kernels.formulas:gelu"}

- op : swiglu
  doc : silu(x) * y.
  args : (Tensor x, Tensor y)
  output : Tensor(out)
  infer_meta : {func : ElementwiseInferMeta}
  register :
    - {backend : [CPU, GPU], layout : STRIDED, dtypes : *floats, impl : "minphi.kernels.formulas:swiglu"}

- op : clip
  doc : >-
    x, raised to min and then lowered to max. Either bound may be None, and a NaN in any of the
    three gives NaN. On a bound, the gradient goes to x.
  args : (Tensor x, Tensor min, Tensor max)
  output : Tensor(out)
  infer_meta : {func : ElementwiseInferMeta}
  optional : min, max
  register :
    - {backend : [CPU, GPU], layout : STRIDED, dtypes : *all, impl : "minphi.kernels.formulas:clip"}

- op : where
  doc : x where the condition is not zero, and y elsewhere.
  args : (Tensor condition, Tensor x, Tensor y)
  output : Tensor(out)
  infer_meta : {func : ElementwiseInferMeta}
  kernel : {func : where, data_type : x}
  data_transform : {skip_transform : condition}
  register :
    - {backend : [CPU, GPU], layout : STRIDED, dtypes : *all, impl : "minphi.kernels.formulas:where"}

- op : adamw
  doc : >-
    One step of AdamW, as torch.optim.AdamW takes it. step counts from 1. step and lr may be
    numbers or tensors, and do not affect the dtype.
  args : >-
    (Tensor param, Tensor grad, Tensor moment1, Tensor moment2, Tensor step, Tensor lr = 1e-3,
    float beta1 = 0.9, float beta2 = 0.999, float eps = 1e-8, float weight_decay = 1e-2)
  output : Tensor(param_out), Tensor(moment1_out), Tensor(moment2_out)
  result : [param, moment1, moment2]
  infer_meta : {func : ElementwiseInferMeta}
  data_transform : {skip_transform : [step, lr]}
  register :
    - {backend : [CPU, GPU], layout : STRIDED, dtypes : *floats, impl : "minphi.kernels.formulas:adamw"}
  inplace : (param -> param_out), (moment1 -> moment1_out), (moment2 -> moment2_out)

- op : softmax
  doc : exp(x), divided by its sum along the axis.
  args : (Tensor x, int axis = -1)
  output : Tensor(out)
  infer_meta : {func : "minphi.infermeta.rows:row"}
  register :
    - {backend : [CPU, GPU], layout : STRIDED, dtypes : *floats, impl : "minphi.kernels.formulas:softmax"}

- op : log_softmax
  doc : The logarithm of softmax, which stays finite where that would round to 0.
  args : (Tensor x, int axis = -1)
  output : Tensor(out)
  infer_meta : {func : "minphi.infermeta.rows:row"}
  register :
    - {backend : [CPU, GPU], layout : STRIDED, dtypes : *floats, impl : "minphi.kernels.formulas:log_softmax"}

- op : rms_norm
  doc : x / sqrt(mean(x * x) + eps) * weight, with the mean along the last axis.
  args : (Tensor x, Tensor weight, float eps = 1e-6)
  output : Tensor(out)
  infer_meta : {func : "minphi.infermeta.rows:row", param : [x, weight]}
  optional : weight
  register :
    - {backend : [CPU, GPU], layout : STRIDED, dtypes : *floats, impl : "minphi.kernels.formulas:rms_norm"}

- op : layer_norm
  doc : (x - mean) / sqrt(variance + eps) * weight + bias, along the last axis.
  args : (Tensor x, Tensor weight, Tensor bias, float eps = 1e-5)
  output : Tensor(out)
  infer_meta : {func : "minphi.infermeta.rows:row", param : [x, weight, bias]}
  optional : weight, bias
  register :
    - {backend : [CPU, GPU], layout : STRIDED, dtypes : *floats, impl : "minphi.kernels.formulas:layer_norm"}

- op : cross_entropy
  doc : >-
    Minus log_softmax of each row of logits at its label, in float32 for half types. label lacks the
    last axis. A label of ignore_index gives 0, and any other outside the row gives NaN.
  args : (Tensor logits, Tensor label, int64_t ignore_index = -100)
  output : Tensor(out)
  infer_meta : {func : "minphi.infermeta.rows:cross_entropy", param : [logits, label]}
  register :
    - {backend : [CPU, GPU], layout : STRIDED, dtypes : *floats, impl : "minphi.kernels.formulas:cross_entropy"}

- op : topk
  doc : >-
    The first k of a stable sort along an axis, descending if largest, and their int64 indices. NaN is
    the largest value. If not sorted, the same k come in the order of their indices.
  args : (Tensor x, int64_t k, int axis = -1, bool largest = true, bool sorted = true)
  output : Tensor(out), Tensor(indices)
  result : [values, indices]
  infer_meta : {func : "minphi.infermeta.selection:topk", param : [x, k, axis]}
  register :
    - {name : quickselect, backend : CPU, layout : STRIDED, dtypes : *ordered, impl : "minphi.kernels.cpu.select.launch:quickselect"}
    - {name : bracket, backend : CPU, layout : STRIDED, dtypes : *ordered, impl : "minphi.kernels.cpu.select.launch:bracket"}
    - {name : block, backend : GPU, layout : STRIDED, dtypes : *ordered, impl : "minphi.kernels.cuda.select.launch:block"}
    - {name : extreme, backend : GPU, layout : STRIDED, dtypes : *ordered, impl : "minphi.kernels.cuda.select.launch:top_extreme"}
    - {name : shared, backend : GPU, layout : STRIDED, dtypes : *ordered, impl : "minphi.kernels.cuda.select.launch:shared"}
  backward : topk_grad

- backward_op : topk_grad
  doc : Gradient of topk, which is out_grad at the indices and 0 elsewhere.
  forward : topk (Tensor x, int64_t k, int axis, bool largest, bool sorted) -> Tensor(out), Tensor(indices)
  args : (Tensor x, Tensor indices, Tensor out_grad, int64_t k, int axis = -1)
  output : Tensor(x_grad)
  infer_meta : {func : KthvalueGradInferMeta}
  kernel : {func : topk_grad, data_type : out_grad}
  register : *indexed_grads
  no_need_buffer : x

- op : median
  doc : The median over one axis or several; over all if axis is None. A NaN among them gives NaN.
  args : (Tensor x, IntArray axis = none, bool keepdim = false)
  output : Tensor(out)
  infer_meta : {func : "minphi.infermeta.selection:median"}
  register : &selectors
    - {name : quickselect, backend : CPU, layout : STRIDED, dtypes : *ordered, impl : "minphi.kernels.cpu.select.launch:quickselect"}
    - {name : network, backend : CPU, layout : STRIDED, dtypes : *ordered, impl : "minphi.kernels.cpu.select.launch:network"}
    - {name : bracket, backend : CPU, layout : STRIDED, dtypes : *ordered, impl : "minphi.kernels.cpu.select.launch:bracket"}
    - {name : block, backend : GPU, layout : STRIDED, dtypes : *ordered, impl : "minphi.kernels.cuda.select.launch:block"}
    - {name : network, backend : GPU, layout : STRIDED, dtypes : *ordered, impl : "minphi.kernels.cuda.select.launch:network"}
    - {name : shared, backend : GPU, layout : STRIDED, dtypes : *ordered, impl : "minphi.kernels.cuda.select.launch:shared"}
  backward : median_grad

- backward_op : median_grad
  doc : Gradient of median, which the two neighbours share by their weights.
  forward : median (Tensor x, IntArray axis, bool keepdim) -> Tensor(out)
  args : (Tensor x, Tensor out_grad, IntArray axis = none, bool keepdim = false)
  output : Tensor(x_grad)
  infer_meta : {func : UnchangedInferMeta, param : [x]}
  kernel : {func : median_grad, data_type : x}
  data_transform : {support_trans_dtype : out_grad}
  register : &quantile_grads
    - {backend : CPU, layout : STRIDED, dtypes : *floats, impl : "minphi.kernels.cpu.select.launch:quantile_grad"}
    - {backend : GPU, layout : STRIDED, dtypes : *floats, impl : "minphi.kernels.cuda.select.launch:quantile_grad"}

- op : nanmedian
  doc : As median, but NaNs are skipped.
  args : (Tensor x, IntArray axis = none, bool keepdim = false)
  output : Tensor(out)
  infer_meta : {func : "minphi.infermeta.selection:median"}
  register : &nanselectors
    - {name : quickselect, backend : CPU, layout : STRIDED, dtypes : *ordered, impl : "minphi.kernels.cpu.select.launch:quickselect.skipping_nan"}
    - {name : network, backend : CPU, layout : STRIDED, dtypes : *ordered, impl : "minphi.kernels.cpu.select.launch:network.skipping_nan"}
    - {name : bracket, backend : CPU, layout : STRIDED, dtypes : *ordered, impl : "minphi.kernels.cpu.select.launch:bracket.skipping_nan"}
    - {name : block, backend : GPU, layout : STRIDED, dtypes : *ordered, impl : "minphi.kernels.cuda.select.launch:block.skipping_nan"}
    - {name : network, backend : GPU, layout : STRIDED, dtypes : *ordered, impl : "minphi.kernels.cuda.select.launch:network.skipping_nan"}
    - {name : shared, backend : GPU, layout : STRIDED, dtypes : *ordered, impl : "minphi.kernels.cuda.select.launch:shared.skipping_nan"}
  backward : nanmedian_grad

- backward_op : nanmedian_grad
  doc : Gradient of nanmedian, which the two neighbours share by their weights.
  forward : nanmedian (Tensor x, IntArray axis, bool keepdim) -> Tensor(out)
  args : (Tensor x, Tensor out_grad, IntArray axis = none, bool keepdim = false)
  output : Tensor(x_grad)
  infer_meta : {func : UnchangedInferMeta, param : [x]}
  kernel : {func : nanmedian_grad, data_type : x}
  data_transform : {support_trans_dtype : out_grad}
  register : &nanquantile_grads
    - {backend : CPU, layout : STRIDED, dtypes : *floats, impl : "minphi.kernels.cpu.select.launch:nanquantile_grad"}
    - {backend : GPU, layout : STRIDED, dtypes : *floats, impl : "minphi.kernels.cuda.select.launch:nanquantile_grad"}

- op : quantile
  doc : >-
    The q-th quantile, as NumPy's. A sequence of q adds a first axis. method is linear, lower, higher,
    nearest or midpoint.
  args : (Tensor x, FloatArray q, IntArray axis = none, bool keepdim = false, str method = "linear")
  output : Tensor(out)
  infer_meta : {func : "minphi.infermeta.selection:quantile"}
  register : *selectors
  backward : quantile_grad

- backward_op : quantile_grad
  doc : Gradient of quantile, which the two neighbours share by their weights.
  forward : quantile (Tensor x, FloatArray q, IntArray axis, bool keepdim, str method) -> Tensor(out)
  args : (Tensor x, Tensor out_grad, FloatArray q, IntArray axis = none, bool keepdim = false, str method = "linear")
  output : Tensor(x_grad)
  infer_meta : {func : UnchangedInferMeta, param : [x]}
  kernel : {func : quantile_grad, data_type : x}
  data_transform : {support_trans_dtype : out_grad}
  register : *quantile_grads

- op : nanquantile
  doc : As quantile, but NaNs are skipped.
  args : (Tensor x, FloatArray q, IntArray axis = none, bool keepdim = false, str method = "linear")
  output : Tensor(out)
  infer_meta : {func : "minphi.infermeta.selection:quantile"}
  register : *nanselectors
  backward : nanquantile_grad

- backward_op : nanquantile_grad
  doc : Gradient of nanquantile, which the two neighbours share by their weights.
  forward : nanquantile (Tensor x, FloatArray q, IntArray axis, bool keepdim, str method) -> Tensor(out)
  args : (Tensor x, Tensor out_grad, FloatArray q, IntArray axis = none, bool keepdim = false, str method = "linear")
  output : Tensor(x_grad)
  infer_meta : {func : UnchangedInferMeta, param : [x]}
  kernel : {func : nanquantile_grad, data_type : x}
  data_transform : {support_trans_dtype : out_grad}
  register : *nanquantile_grads
