// Replaces torch's CUDA kernels by its CPU kernels, which work on the same bytes.
// Their results are then copied into tensors from the real caching allocator.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_native.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/empty_strided_native.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <torch/library.h>

#include <set>

#include "card.h"

using namespace at;
using std::optional;

namespace {

const Device kCard(kCUDA, 0);

// Failures that a test injects

// Raises as torch's allocator would, for `tensor_limit` and `failing_at` in __init__.py.
void maybe_fail(int64_t bytes) {
  if (bytes == 0) return;
  const bool is_chosen = ++mock_card.tensor_allocations == mock_card.failing_allocation;
  if (!is_chosen && mock_card.tensor_limit_bytes == INT64_MAX) return;
  globalContext().lazyInitDevice(kCUDA);
  const int64_t used = getDeviceAllocator(kCUDA)->getDeviceStats(0).allocated_bytes[0].current;
  const int64_t limit = std::min<int64_t>(mock_card.tensor_limit_bytes, mock_card.total_bytes);
  if (!is_chosen && used + bytes <= limit) return;
  mock_card.injected_failures++;
  using c10::CachingAllocator::format_size;
  TORCH_CHECK_WITH(OutOfMemoryError, false, "CUDA out of memory. Tried to allocate ",
                   format_size(bytes), ". GPU 0 has a total capacity of ", format_size(limit),
                   " of which ", format_size(std::max<int64_t>(limit - used, 0)),
                   " is free. Of the allocated memory ", format_size(used),
                   " is allocated by PyTorch, and 0 bytes is reserved by PyTorch but unallocated.");
}

Tensor checked_empty(IntArrayRef sizes, optional<ScalarType> dtype, optional<Layout> layout,
                     optional<Device> device, optional<bool> pin, optional<MemoryFormat> format) {
  at::detail::check_size_nonnegative(sizes);
  maybe_fail(c10::multiply_integers(sizes) * elementSize(dtype_or_default(dtype)));
  return native::empty_cuda(sizes, dtype, layout, device, pin, format);
}

Tensor checked_empty_strided(IntArrayRef sizes, IntArrayRef strides, optional<ScalarType> dtype,
                             optional<Layout> layout, optional<Device> device, optional<bool> pin) {
  at::detail::check_size_nonnegative(sizes);
  maybe_fail(at::detail::computeStorageNbytes(sizes, strides, elementSize(dtype_or_default(dtype))));
  return native::empty_strided_cuda(sizes, strides, dtype, layout, device, pin);
}

// Between the card and the host

// A CPU tensor over the same bytes. If a kernel enlarges it, it moves to CPU memory.
Tensor host_view(const Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor;
  void* data = const_cast<void*>(tensor.storage().data());
  TORCH_CHECK(!data || place_of(data) != Place::kNowhere,
              "CUDA error: an illegal memory access was encountered");
  Storage storage(Storage::use_byte_size_t(), tensor.storage().nbytes(), DataPtr(data, Device(kCPU)),
                  c10::GetAllocator(kCPU), /*resizable=*/true);
  auto view = c10::make_intrusive<TensorImpl>(std::move(storage), DispatchKeySet(DispatchKey::CPU),
                                              tensor.dtype());
  view->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  view->_set_conj(tensor.is_conj());
  view->_set_neg(tensor.is_neg());
  return Tensor(view);
}

Tensor& copy_into(Tensor& to, const Tensor& from, bool non_blocking) {
  if (to.is_cuda() != from.is_cuda() && !non_blocking) mock_card.synchronizations++;
  if (!to.is_same(from)) host_view(to).copy_(host_view(from));
  return to;
}

Tensor to_card(const Tensor& result) {
  const Tensor dense = result.is_non_overlapping_and_dense() ? result : result.contiguous();
  Tensor copy = at::empty_strided(dense.sizes(), dense.strides(), dense.options().device(kCard));
  host_view(copy).copy_(dense);
  return copy;
}

// Gives an `out=` tensor the shape, and if need be the new memory, that the kernel gave its view.
void follow_resize(const Tensor& tensor, const Tensor& view) {
  const bool has_moved = view.storage().data() != tensor.storage().data();
  if (!has_moved && view.sizes() == tensor.sizes() && view.strides() == tensor.strides()) return;
  if (has_moved) {
    maybe_fail(view.storage().nbytes());
    tensor.resize_({int64_t(view.storage().nbytes() / view.itemsize()) - tensor.storage_offset()});
  }
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(view.sizes(), view.strides());
  if (has_moved) host_view(tensor).copy_(view);
}

// Running an operator

IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList changed(value.toList().elementType());
  for (const IValue& each : value.toListRef()) changed.push_back(map_tensors(each, change));
  return changed;
}

// As on a card, a CPU tensor may join only as an index, as lengths, or as a scalar that is read.
void check_device(const std::string& name, const Tensor& tensor, bool is_written) {
  if (tensor.is_cuda()) return;
  if (name.find("index") != name.npos || name.find("ctc_loss") != name.npos) return;
  TORCH_CHECK(tensor.dim() == 0 && !is_written && name != "aten::equal" && name != "aten::cat",
              "Expected all tensors to be on the same device, but found at least two devices, "
              "cuda:0 and cpu! (", name, ")");
}

// While it lives, the CPU's generator is seeded from the seed and the offset of the card's.
class BorrowedGenerator {
 public:
  explicit BorrowedGenerator(Generator card) : card_(std::move(card)) {
    host_.set_current_seed(card_.current_seed() * 2654435761u + card_.get_offset() + 1);
  }
  ~BorrowedGenerator() { host_.set_state(host_state_); }
  void advance() { card_.set_offset(card_.get_offset() + 4); }

 private:
  Generator card_;
  Generator host_ = at::detail::getDefaultCPUGenerator();
  Tensor host_state_ = host_.get_state();
};

// An operator's arguments as its CPU kernel takes them.
struct HostCall {
  struct Pair {
    Tensor card, host;
  };

  torch::jit::Stack stack;
  std::vector<Pair> written;
  // A real kernel allocates before it writes, so a failure leaves BatchNorm's statistics alone.
  // Here the results are allocated last, so the kernel gets copies of them.
  std::vector<Pair> statistics;
  optional<Generator> generator;

  void add(const std::string& name, const c10::Argument& argument, const IValue& value) {
    if (value.isDevice()) return stack.push_back(Device(kCPU));
    if (value.isGenerator()) {
      generator = value.toGenerator();
      return stack.push_back(IValue());
    }
    const bool is_written = argument.alias_info() && argument.alias_info()->isWrite();
    stack.push_back(map_tensors(value, [&](const Tensor& tensor) {
      check_device(name, tensor, is_written);
      const Tensor view = host_view(tensor);
      if (argument.name().starts_with("running_")) {
        statistics.push_back({tensor, view.clone()});
        return statistics.back().host;
      }
      if (is_written) written.push_back({tensor, view});
      return view;
    }));
  }

  void move_results_to_card() {
    for (const auto& [card, host] : written) follow_resize(card, host);
    for (IValue& result : stack) {
      result = map_tensors(result, [&](const Tensor& tensor) {
        for (const auto& [card, host] : written) {
          if (host.is_same(tensor)) return card;
        }
        return to_card(tensor);
      });
    }
    for (const auto& [card, host] : statistics) host_view(card).copy_(host);
  }
};

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  static const std::set<std::string> synchronizing = {"aten::_local_scalar_dense", "aten::equal",
                                                      "aten::masked_select", "aten::nonzero"};
  const std::string& name = op.schema().name();
  const auto& arguments = op.schema().arguments();
  c10::impl::ExcludeDispatchKeyGuard plain(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                           c10::autocast_dispatch_keyset);
  HostCall call;
  for (size_t i = 0; i < arguments.size(); i++) {
    call.add(name, arguments[i], torch::jit::peek(*stack, i, arguments.size()));
  }
  optional<BorrowedGenerator> generator;
  if (op.hasTag(Tag::nondeterministic_seeded)) {
    generator.emplace(call.generator.value_or(globalContext().defaultGenerator(kCard)));
  }
  if (synchronizing.contains(name)) mock_card.synchronizations++;

  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), &call.stack);
  call.move_results_to_card();

  if (generator) generator->advance();
  torch::jit::drop(*stack, arguments.size());
  stack->insert(stack->end(), call.stack.begin(), call.stack.end());
}

struct IgnoreWarnings : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

// `names` are the operators to replace, ending in a null pointer.
extern "C" void mock_install(const char** names) {
  static auto& library =
      *new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  IgnoreWarnings ignore;  // torch warns when a kernel is replaced.
  c10::WarningUtils::WarningHandlerGuard guard(&ignore);
  for (; *names; names++) {
    library.impl(*names, torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
  }
  library.impl("copy_", copy_into);
  library.impl("empty.memory_format", checked_empty);
  library.impl("empty_strided", checked_empty_strided);
}
