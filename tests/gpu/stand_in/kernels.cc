// Gives each kernel that is written for CUDA the body of the CPU's. Its definition stays, so
// TensorFlow places operations by the real GPU's dtypes, and keeps the same arguments on the host.

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <unordered_map>

#include "tensorflow/core/framework/kernel_def_util.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace tensorflow {

void* GlobalKernelRegistry();

namespace {

using kernel_factory::OpKernelFactory;

// These two are private to op_kernel.cc, so their layout is repeated here.
struct Registration {
  KernelDef definition;
  std::string class_name;
  std::unique_ptr<OpKernelFactory> factory;
};

struct Registry {
  mutex lock;
  std::unordered_multimap<std::string, Registration> kernels;
};

class CpuBody : public OpKernelFactory {
 public:
  explicit CpuBody(std::vector<Registration*> candidates) : candidates_(std::move(candidates)) {}

  OpKernel* Create(OpKernelConstruction* context) override {
    for (Registration* candidate : candidates_) {
      bool matches = false;
      if (KernelAttrsMatch(candidate->definition, AttrSlice(context->def()), &matches).ok() &&
          matches) {
        return candidate->factory->Create(context);
      }
    }
    context->SetStatus(
        absl::UnimplementedError("The stand-in GPU has no CPU kernel for " + context->def().op()));
    return nullptr;
  }

 private:
  std::vector<Registration*> candidates_;
};

bool IsForCuda(const std::string& class_name) {
  const char* name = class_name.c_str();
  return strcasestr(name, "gpu") || strcasestr(name, "mlir") || strcasestr(name, "cud");
}

}  // namespace

extern "C" void give_gpu_kernels_cpu_bodies() {
  auto& kernels = static_cast<Registry*>(GlobalKernelRegistry())->kernels;
  std::map<std::string, std::vector<Registration*>> on_cpu;
  for (auto& [key, kernel] : kernels) {
    if (key.rfind(kernel.definition.op() + ":", 0) != 0) {
      fputs("TensorFlow's registry of kernels has another layout.\n", stderr);
      abort();
    }
    if (kernel.definition.device_type() == "CPU" && kernel.definition.label().empty()) {
      on_cpu[kernel.definition.op()].push_back(&kernel);
    }
  }
  for (auto& [key, kernel] : kernels) {
    if (kernel.definition.device_type() == "GPU" && IsForCuda(kernel.class_name)) {
      kernel.factory = std::make_unique<CpuBody>(on_cpu[kernel.definition.op()]);
    }
  }
}

}  // namespace tensorflow
