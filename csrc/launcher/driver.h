// The CUDA driver, opened at first use so that importing the module needs none.
#pragma once

#include <cuda.h>
#include <dlfcn.h>

#include <stdexcept>
#include <string>
#include <vector>

namespace vidrial::launcher {

#define VIDRIAL_DRIVER_FUNCTIONS(X) \
  X(cuCtxGetDevice)                 \
  X(cuCtxPopCurrent)                \
  X(cuCtxPushCurrent)               \
  X(cuDeviceGet)                    \
  X(cuDevicePrimaryCtxRetain)       \
  X(cuGetErrorName)                 \
  X(cuGetErrorString)               \
  X(cuKernelGetFunction)            \
  X(cuKernelSetAttribute)           \
  X(cuLaunchKernelEx)               \
  X(cuLibraryGetKernel)             \
  X(cuLibraryLoadData)              \
  X(cuOccupancyMaxActiveClusters)   \
  X(cuTensorMapEncodeIm2col)        \
  X(cuTensorMapEncodeTiled)         \
  X(cuThreadExchangeStreamCaptureMode)

struct LaunchError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class Driver {
  void* library = open_library();

 public:
// cuda.h renames some functions to a later version, so the name must expand before it is quoted.
#define VIDRIAL_QUOTE(name) #name
#define VIDRIAL_DECLARE(name) \
  decltype(&::name) name = reinterpret_cast<decltype(&::name)>(find(VIDRIAL_QUOTE(name)));
  VIDRIAL_DRIVER_FUNCTIONS(VIDRIAL_DECLARE)

  static const Driver& get() {
    static const Driver driver;
    return driver;
  }

  void check(CUresult result, const char* action, const std::string& subject) const {
    if (result == CUDA_SUCCESS) return;
    const char *name = "unknown error", *meaning = "";
    cuGetErrorName(result, &name);
    cuGetErrorString(result, &meaning);
    throw LaunchError(std::string("could not ") + action + " " + subject + ": " +
                      (name ? name : "unknown error") + ", " + (meaning ? meaning : ""));
  }

 private:
  static void* open_library() {
    if (void* library = dlopen("libcuda.so.1", RTLD_NOW)) return library;
    throw std::runtime_error(std::string("could not open the CUDA driver: ") + dlerror());
  }

  void* find(const char* name) const {
    if (void* function = dlsym(library, name)) return function;
    throw std::runtime_error(std::string("the CUDA driver is too old: it lacks ") + name);
  }
};

// Makes a device current for a scope. A new thread, such as autograd's, has no context at all.
class DeviceGuard {
 public:
  explicit DeviceGuard(int ordinal) {
    const Driver& driver = Driver::get();
    driver.check(driver.cuDeviceGet(&device, ordinal), "find", "the tensors' device");
    CUdevice current;
    if (driver.cuCtxGetDevice(&current) == CUDA_SUCCESS && current == device) return;

    static std::vector<CUcontext> primary;  // guarded by the GIL, and retained for good
    if (primary.size() <= size_t(ordinal)) primary.resize(ordinal + 1);
    if (!primary[ordinal]) {
      driver.check(driver.cuDevicePrimaryCtxRetain(&primary[ordinal], device), "open", "a context");
    }
    driver.check(driver.cuCtxPushCurrent(primary[ordinal]), "enter", "a context");
    pushed = true;
  }

  ~DeviceGuard() {
    CUcontext popped;
    if (pushed) Driver::get().cuCtxPopCurrent(&popped);
  }

  DeviceGuard(const DeviceGuard&) = delete;

  CUdevice device;

 private:
  bool pushed = false;
};

// Lets this thread load code while a CUDA graph is being captured.
class RelaxedCapture {
 public:
  RelaxedCapture() { Driver::get().cuThreadExchangeStreamCaptureMode(&mode); }
  ~RelaxedCapture() { Driver::get().cuThreadExchangeStreamCaptureMode(&mode); }
  RelaxedCapture(const RelaxedCapture&) = delete;

 private:
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
};

}  // namespace vidrial::launcher
