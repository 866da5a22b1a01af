// The device's operators. Those that allocate, copy or make views are written out here.
// Every other one runs its CPU kernel on copies of its arguments.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <torch/library.h>

#include "memory.h"

namespace simulated {

using namespace at;
using std::optional;

const DispatchKeySet kKeys(DispatchKey::CUDA);

// The copies that the CPU fallback makes are not the program's, so they are not counted.
thread_local int fallback_depth = 0;

struct InsideFallback {
  InsideFallback() { fallback_depth++; }
  ~InsideFallback() { fallback_depth--; }
};

void count_kernel(bool synchronizes) {
  if (fallback_depth > 0) return;
  simulated_memory.kernels++;
  if (synchronizes) simulated_memory.synchronizations++;
}

// A CPU tensor over the same bytes. It does not own them.
Tensor host_view(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  Storage storage(Storage::use_byte_size_t(), tensor.storage().nbytes(),
                  DataPtr(tensor.storage().mutable_data(), Device(kCPU)));
  auto view = c10::make_intrusive<TensorImpl>(std::move(storage), DispatchKeySet(DispatchKey::CPU),
                                              tensor.dtype());
  view->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  view->_set_conj(tensor.is_conj());
  view->_set_neg(tensor.is_neg());
  return Tensor(view);
}

Tensor make_empty(IntArrayRef sizes, optional<ScalarType> dtype, optional<Layout>,
                  optional<Device>, optional<bool>, optional<MemoryFormat> format) {
  return at::detail::empty_generic(sizes, &allocator, kKeys, dtype_or_default(dtype), format);
}

Tensor make_empty_strided(IntArrayRef sizes, IntArrayRef strides, optional<ScalarType> dtype,
                          optional<Layout>, optional<Device>, optional<bool>) {
  return at::detail::empty_strided_generic(sizes, strides, &allocator, kKeys,
                                           dtype_or_default(dtype));
}

Tensor& copy_into(Tensor& to, const Tensor& from, bool non_blocking) {
  count_kernel(/*synchronizes=*/to.is_cpu() != from.is_cpu() && !non_blocking);
  if (!to.is_same(from)) host_view(to).copy_(host_view(from));
  return to;
}

const Tensor& resize(const Tensor& tensor, IntArrayRef sizes, optional<MemoryFormat> format) {
  if (tensor.sizes() == sizes && !format) return tensor;
  const size_t needed =
      (c10::multiply_integers(sizes) + tensor.storage_offset()) * tensor.itemsize();
  auto* storage = tensor.storage().unsafeGetStorageImpl();
  if (needed > storage->nbytes()) {
    auto grown = allocator.allocate(needed);
    if (storage->nbytes() > 0) std::memcpy(grown.get(), storage->data(), storage->nbytes());
    storage->set_data_ptr_noswap(std::move(grown));
    storage->set_nbytes(needed);
  }
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  if (format) tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  return tensor;
}

// The CPU fallback writes the result of an in-place or `out=` operator back with this.
Tensor write_back(const Tensor& from, const Tensor& to) {
  if (!to.is_cpu()) resize(to, from.sizes(), std::nullopt);
  host_view(to).copy_(host_view(from));
  return to;
}

Tensor& set_view(Tensor& tensor, Storage storage, int64_t offset, IntArrayRef sizes,
                 IntArrayRef strides) {
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  if (strides.empty()) {
    impl->set_sizes_contiguous(sizes);
    impl->set_storage_offset(offset);
  } else {
    impl->set_sizes_and_strides(sizes, strides, offset);
  }
  return tensor;
}

Tensor& set_storage(Tensor& tensor, Storage storage) {
  const int64_t elements = storage.nbytes() / tensor.itemsize();
  return set_view(tensor, std::move(storage), 0, {elements}, {});
}

Tensor& set_tensor(Tensor& tensor, const Tensor& source) {
  return set_view(tensor, source.storage(), source.storage_offset(), source.sizes(),
                  source.strides());
}

// As on CUDA, a CPU tensor may join only as an index, or as a scalar that is read.
void check_devices(const FunctionSchema& schema, const torch::jit::Stack& stack) {
  const auto& name = schema.name();
  if (name.starts_with("aten::index") || name.starts_with("aten::_index") ||
      name == "aten::_ctc_loss")
    return;
  const bool takes_scalars = name != "aten::equal" && name != "aten::cat" && name != "aten::stack";
  const auto values = torch::jit::last(stack, schema.arguments().size());
  for (size_t i = 0; i < values.size(); i++) {
    const auto* alias = schema.arguments()[i].alias_info();
    const bool may_be_scalar = takes_scalars && !(alias && alias->isWrite());
    std::vector<Tensor> tensors;
    if (values[i].isTensor()) tensors = {values[i].toTensor()};
    if (values[i].isTensorList()) tensors = values[i].toTensorVector();
    for (const auto& tensor : tensors)
      TORCH_CHECK(!tensor.defined() || !tensor.is_cpu() || (may_be_scalar && tensor.dim() == 0),
                  "Expected all tensors to be on the same device, but found at least two devices, "
                  "cuda:0 and cpu! (", name, ")");
  }
}

// BatchNorm updates its running statistics though its schema does not say so. The fallback would
// update copies and drop them, so it gets views. Returns the tensors that own the views' bytes.
std::vector<Tensor> share_running_statistics(const FunctionSchema& schema,
                                             torch::jit::Stack& stack) {
  std::vector<Tensor> owners;
  const auto& arguments = schema.arguments();
  for (size_t i = 0; i < arguments.size(); i++) {
    auto& value = torch::jit::peek(stack, i, arguments.size());
    if (arguments[i].name().starts_with("running_") && !arguments[i].alias_info() &&
        value.isTensor() && value.toTensor().defined()) {
      owners.push_back(value.toTensor());
      value = host_view(owners.back());
    }
  }
  return owners;
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  check_devices(op.schema(), *stack);
  const auto& name = op.schema().name();
  count_kernel(/*synchronizes=*/name == "aten::_local_scalar_dense" || name == "aten::equal" ||
               name == "aten::nonzero" || name == "aten::masked_select");
  const auto owners = share_running_statistics(op.schema(), *stack);
  InsideFallback inside;
  native::cpu_fallback(op, stack);
}

TORCH_LIBRARY_IMPL(_, CUDA, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", make_empty);
  library.impl("empty_strided", make_empty_strided);
  library.impl("copy_", copy_into);
  library.impl("_copy_from_and_resize", write_back);
  library.impl("resize_", resize);
  library.impl("set_.source_Storage_storage_offset", set_view);
  library.impl("set_.source_Storage", set_storage);
  library.impl("set_.source_Tensor", set_tensor);
  library.impl("as_strided", native::as_strided_tensorimpl);
  library.impl("view", native::view);
  library.impl("_reshape_alias", native::_reshape_alias);
  library.impl("unfold", native::unfold);
  library.impl("view_as_real", native::view_as_real);
  library.impl("view_as_complex", native::view_as_complex);
  // These have a default kernel for every device, which would take precedence over the fallback.
  for (auto* name :
       {"convolution", "convolution_backward", "native_layer_norm", "native_group_norm", "cat"})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}

}  // namespace simulated
