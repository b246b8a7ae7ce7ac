// Stands in for libcuda and libnvrtc. It runs nothing, but refuses what the real ones refuse, and
// what they would answer with undefined behaviour. A "cubin" is the kernel's source.

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <mutex>
#include <string>
#include <vector>

#ifndef DRIVER_MAJOR
#define DRIVER_MAJOR 13
#endif
#ifndef NVRTC_MAJOR
#define NVRTC_MAJOR 13
#endif

namespace {

constexpr int kDevices = 16;
constexpr int kOldDevice = 15;
constexpr int kAmpereDevice = 14;
constexpr int kInvalidValue = 1;
constexpr int kGlobalMode = 0;

// Also serves as the device's context. The counts are those of `stand_in.rs`.
struct Device {
  struct {
    size_t loaded, launches, overlapped, tensor_maps, waits;
  } counts;
  // Launches up to this one have finished.
  size_t finished;
  double clock_ms;
  bool out_of_memory;
};

// Also serves as its one function. Never freed, so that a late use can be caught.
struct Module {
  Device* device;
  std::string source;
  int shared_limit = 48 << 10;
  size_t last_launch = 0;
  bool in_graph = false, unloaded = false;
};

struct Stream {
  bool capturing;
  uintptr_t workspace_start, workspace_end;
};

struct LaunchAttribute {
  int id;
  alignas(8) unsigned value[16];
};

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  Stream* stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

std::mutex mutex;
Device devices[kDevices];
thread_local std::vector<Device*> contexts;
thread_local int capture_mode = kGlobalMode;
// Whether the stream that this thread last asked about was capturing.
thread_local bool capturing = false;

Device* current() { return contexts.empty() ? nullptr : contexts.back(); }

// The number after `text` in a kernel's source.
unsigned constant(const Module& module, const std::string& text) {
  const size_t at = module.source.find(text);
  return at == std::string::npos ? 0 : std::stoul(module.source.substr(at + text.size(), 12));
}

template <class T, class Value>
int give(T* result, Value value) {
  *result = value;
  return 0;
}

}  // namespace

#define REQUIRE(condition) \
  if (!(condition)) return std::fprintf(stderr, "%s: not %s\n", __func__, #condition), kInvalidValue
#define IN_CONTEXT                   \
  const std::lock_guard lock(mutex); \
  REQUIRE(current())

extern "C" {

void stand_in_counts(int device, void* counts) {
  const std::lock_guard lock(mutex);
  std::memcpy(counts, &devices[device].counts, sizeof(devices[device].counts));
}
void stand_in_exhaust(int device, bool on) { devices[device].out_of_memory = on; }
void stand_in_select(int device) { contexts = {&devices[device]}; }
int stand_in_selected() {
  return contexts.size() == 1 ? current() - devices : -1 - contexts.size();
}
int stand_in_capture_mode() { return capture_mode; }

int cuInit(unsigned) { return 0; }
int cuDriverGetVersion(int* version) { return give(version, 1000 * DRIVER_MAJOR); }
int cuGetErrorName(int error, const char** name) {
  return give(name, error == 2 ? "CUDA_ERROR_OUT_OF_MEMORY" : "CUDA_ERROR_INVALID_VALUE");
}
int cuDeviceGetCount(int* count) { return give(count, kDevices); }
int cuDeviceGet(int* device, int ordinal) {
  return ordinal < kDevices ? give(device, ordinal) : kInvalidValue;
}
int cuDeviceGetName(char* name, int length, int device) {
  return std::snprintf(name, length, "Stand-in %d", device) < 0;
}
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  const int capability = device == kOldDevice ? 75 : device == kAmpereDevice ? 80 : 90;
  enum { kMultiprocessors = 16, kL2Bytes = 38, kMajor = 75, kMinor = 76, kSharedOptIn = 97 };
  if (attribute == kMultiprocessors) return give(value, 132);
  if (attribute == kL2Bytes) return give(value, 50 << 20);
  if (attribute == kSharedOptIn) return give(value, (capability == 90 ? 227 : 163) << 10);
  REQUIRE(attribute == kMajor || attribute == kMinor);
  return give(value, attribute == kMajor ? capability / 10 : capability % 10);
}

int cuDevicePrimaryCtxRetain(Device** context, int device) {
  return give(context, &devices[device]);
}
int cuCtxGetCurrent(Device** context) { return give(context, current()); }
int cuCtxPushCurrent_v2(Device* context) { return contexts.push_back(context), 0; }
int cuCtxPopCurrent_v2(Device** context) {
  return give(context, current()), contexts.pop_back(), 0;
}
int cuCtxSynchronize() {
  IN_CONTEXT;
  REQUIRE(!capturing);
  current()->counts.waits++;
  return give(&current()->finished, current()->counts.launches);
}
int cuThreadExchangeStreamCaptureMode(int* mode) { return std::swap(*mode, capture_mode), 0; }
int cuStreamIsCapturing(Stream* stream, int* status) {
  IN_CONTEXT;
  return give(status, capturing = stream->capturing);
}

int cuModuleLoadData(Module** module, const char* image) {
  IN_CONTEXT;
  REQUIRE(capture_mode != kGlobalMode);
  if (current()->out_of_memory) return 2;
  current()->counts.loaded++;
  return give(module, new Module{current(), image});
}
int cuModuleGetFunction(Module** function, Module* module, const char* name) {
  REQUIRE(module->source.find(name) != std::string::npos);
  return give(function, module);
}
int cuFuncSetAttribute(Module* function, int attribute, int value) {
  enum { kMaxDynamicShared = 8 };
  return attribute == kMaxDynamicShared ? give(&function->shared_limit, value) : 0;
}
int cuModuleUnload(Module* module) {
  IN_CONTEXT;
  REQUIRE(module->device == current() && !module->unloaded && !module->in_graph);
  REQUIRE(module->last_launch <= current()->finished);
  current()->counts.loaded--;
  return give(&module->unloaded, true);
}

int cuLaunchKernelEx(const LaunchConfig* config, Module* function, void** arguments, void** extra) {
  enum { kClusterDimension = 4, kProgrammaticSerialization = 6 };
  IN_CONTEXT;
  Device& device = *current();
  REQUIRE(function->device == &device && !function->unloaded && arguments[0] && !extra);
  REQUIRE(config->grid[0] > 0 && config->grid[1] * config->grid[2] == 1);
  REQUIRE(config->shared_bytes <= unsigned(function->shared_limit));
  unsigned cluster = 1;
  for (unsigned i = 0; i < config->attribute_count; i++) {
    const auto& [id, value] = config->attributes[i];
    REQUIRE(&device != &devices[kAmpereDevice]);
    if (id == kClusterDimension) cluster = value[0] * value[1] * value[2];
    device.counts.overlapped += id == kProgrammaticSerialization && value[0] == 1;
  }
  if (const unsigned threads = constant(*function, " THREADS = ")) {
    REQUIRE(config->block[0] == threads && cluster == constant(*function, " CLUSTER = "));
    REQUIRE(config->shared_bytes == constant(*function, " SHARED_BYTES = "));
    REQUIRE(config->grid[0] % cluster == 0);
  } else {
    const auto* flush = static_cast<const uintptr_t*>(arguments[0]);
    REQUIRE(flush[0] >= config->stream->workspace_start);
    REQUIRE(flush[0] + 16 * flush[1] <= config->stream->workspace_end);
  }
  function->in_graph |= config->stream->capturing;
  function->last_launch = ++device.counts.launches;
  device.clock_ms += function->in_graph ? 1 : 0.002;
  return 0;
}

int cuTensorMapEncodeTiled(void* map, int type, unsigned rank, uintptr_t address,
                           const uint64_t* sizes, const uint64_t* strides, const unsigned* box,
                           const unsigned* steps, int interleave, int, int, int) {
  enum { kFloat16 = 6, kBfloat16 = 9 };
  IN_CONTEXT;
  const unsigned row_bytes = box[0] * (type == kFloat16 || type == kBfloat16 ? 2 : 4);
  REQUIRE(uintptr_t(map) % 64 == 0 && address && address % 16 == 0 && !interleave);
  REQUIRE(rank >= 1 && rank <= 5 && row_bytes % 16 == 0 && row_bytes <= 128);
  for (unsigned i = 0; i < rank; i++) {
    REQUIRE(sizes[i] >= 1 && sizes[i] <= 1ull << 32 && box[i] >= 1 && box[i] <= 256);
    REQUIRE(steps[i] == 1 && (i == 0 || (strides[i - 1] % 16 == 0 && strides[i - 1] < 1ull << 40)));
  }
  current()->counts.tensor_maps++;
  return 0;
}

int cuTensorMapEncodeIm2col(void* map, int, unsigned rank, uintptr_t address, const uint64_t* sizes,
                            const uint64_t* strides, const int*, const int*, unsigned channels,
                            unsigned windows, const unsigned* steps, int interleave, int, int,
                            int) {
  IN_CONTEXT;
  REQUIRE(uintptr_t(map) % 64 == 0 && address && address % 16 == 0 && !interleave);
  REQUIRE(rank >= 3 && rank <= 5 && channels <= 256 && windows >= 1 && windows <= 1024);
  for (unsigned i = 0; i < rank; i++) {
    REQUIRE(sizes[i] >= 1 && sizes[i] <= 1ull << 32 && steps[i] >= 1 && steps[i] <= 8);
    REQUIRE(i == 0 || (strides[i - 1] % 16 == 0 && strides[i - 1] < 1ull << 40));
  }
  current()->counts.tensor_maps++;
  return 0;
}

int cuMemcpyDtoDAsync_v2(uintptr_t to, uintptr_t from, size_t bytes, Stream* stream) {
  IN_CONTEXT;
  REQUIRE(to >= stream->workspace_start && to + bytes <= stream->workspace_end);
  REQUIRE(from && to % 256 == from % 256 && !stream->capturing);
  return 0;
}

int cuEventCreate(double** event, unsigned) { return give(event, new double); }
int cuEventDestroy_v2(double* event) { return delete event, 0; }
int cuEventRecord(double* event, Stream* stream) {
  IN_CONTEXT;
  REQUIRE(!stream->capturing);
  return give(event, current()->clock_ms);
}
int cuEventSynchronize(double*) {
  IN_CONTEXT;
  REQUIRE(capture_mode != kGlobalMode);
  return current()->counts.waits++, 0;
}
int cuEventElapsedTime(float* ms, double* start, double* end) { return give(ms, *end - *start); }

int nvrtcVersion(int* major, int* minor) { return give(major, NVRTC_MAJOR) + give(minor, 0); }
int nvrtcCreateProgram(std::string** program, const char* source, const char*, int,
                       const char* const*, const char* const*) {
  return give(program, new std::string(source));
}
int nvrtcDestroyProgram(std::string** program) { return delete *program, 0; }
int nvrtcCompileProgram(std::string*, int, const char* const*) { return 0; }
int nvrtcGetProgramLogSize(std::string*, size_t* size) { return give(size, 1); }
int nvrtcGetProgramLog(std::string*, char* log) { return give(log, '\0'); }
int nvrtcGetCUBINSize(std::string* program, size_t* size) {
  return give(size, program->size() + 1);
}
int nvrtcGetCUBIN(std::string* program, char* cubin) {
  return std::strcpy(cubin, program->c_str()), 0;
}

}  // extern "C"
