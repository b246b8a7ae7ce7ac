// Stands in for libcuda and libnvrtc. It runs nothing, but refuses what the real ones refuse, and
// what they would answer with undefined behaviour. A "cubin" is the architecture, on a
// line of its own, and the kernel's source.

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#ifndef DRIVER_MAJOR
#define DRIVER_MAJOR 13
#endif
#ifndef NVRTC_MAJOR
#define NVRTC_MAJOR 13
#endif

namespace {

constexpr int kDevices = 32;
constexpr int kOldDevice = 15;
constexpr int kAmpereDevice = 14;
// Later than any GPU that the compiler knows: in its last generation, and past that.
constexpr int kLateDevice = 30;
constexpr int kFutureDevice = 31;
constexpr int kKnownCapabilities[] = {75, 80, 86, 89, 90, 100, 120};
constexpr int kMultiprocessors = 132;
constexpr int kInvalidContext = 201;
constexpr int kNotReady = 600;
constexpr int kCancelled = 16;
constexpr int kNotSupported = 801;
constexpr int kInvalidValue = 1;
constexpr int kGlobalMode = 0;

struct Device;

// A destroyed green context's handle goes to the next one.
struct Context {
  Device* device;
  int multiprocessors;
  size_t launches, last_grid;
};

// The counts are those of `stand_in.rs`.
struct Device {
  struct {
    size_t loaded, launches, overlapped, tensor_maps, waits;
  } counts;
  // Launches up to this one have finished.
  size_t finished;
  double clock_ms;
  bool out_of_memory, hides_green_streams, lags;
  Context primary{this, kMultiprocessors}, green{this};
};

// Also serves as its one kernel. Never freed, so that a late use can be caught.
struct Library {
  Device* device;
  std::string source;
  int shared_limit = 48 << 10;
  size_t last_launch = 0;
  bool in_graph = false, unloaded = false;
};

struct Stream {
  bool capturing;
  uintptr_t workspace_start, workspace_end;
  uint8_t ordinal;
  bool is_green;
};

struct Event {
  Context* context;
  double ms;
};

struct Program {
  std::string source, architecture;
  int (*is_cancelled)(void*, void*);
};

std::atomic<bool> holds_compiles;
std::atomic<int> compiles_under_way;

// NVRTC makes static objects as it first compiles, and crashes if they are destroyed under it.
struct CompilerState {
  const pid_t owner = getpid();
  ~CompilerState() {
    if (compiles_under_way > 0 && owner == getpid()) std::abort();
  }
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
thread_local std::vector<Context*> contexts;
thread_local int capture_mode = kGlobalMode;
// Whether the stream that this thread last asked about was capturing.
thread_local bool capturing = false;

Context* context() { return contexts.empty() ? nullptr : contexts.back(); }
Device* current() { return contexts.empty() ? nullptr : context()->device; }

// The null stream is another one in each context.
Context* context_of(const Stream* stream) {
  if (!stream) return context();
  return stream->is_green ? &devices[stream->ordinal].green : &devices[stream->ordinal].primary;
}

bool is_capturing(const Stream* stream) { return stream && stream->capturing; }

bool is_in_workspace(const Stream* stream, uintptr_t start, size_t bytes) {
  return !stream || (start >= stream->workspace_start && start + bytes <= stream->workspace_end);
}

int capability_of(int device) {
  switch (device) {
    case kOldDevice:
      return 75;
    case kAmpereDevice:
      return 80;
    case kLateDevice:
      return 121;
    case kFutureDevice:
      return 130;
    default:
      return 90;
  }
}

int capability_in(const std::string& code) { return std::stoi(code.substr(code.find('_') + 1)); }

bool runs_on(const std::string& code, int capability) {
  const bool is_ptx = code.starts_with("compute_");
  return capability_in(code) <= capability &&
         (is_ptx || capability_in(code) / 10 == capability / 10);
}

// Empty where the architecture does not lead to this form.
std::string code_of(const Program* program, const char* prefix) {
  return program->architecture.starts_with(prefix) ? program->architecture + "\n" + program->source
                                                   : "";
}

// The number after `text` in a kernel's source.
unsigned constant(const Library& library, const std::string& text) {
  const size_t at = library.source.find(text);
  return at == std::string::npos ? 0 : std::stoul(library.source.substr(at + text.size(), 12));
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
void stand_in_select(int device) { contexts = {&devices[device].primary}; }
int stand_in_selected() {
  return contexts.size() == 1 ? current() - devices : -1 - contexts.size();
}
void stand_in_make_green(int device, int multiprocessors) {
  devices[device].green = {&devices[device], multiprocessors};
}
void stand_in_select_green(int device) { contexts = {&devices[device].green}; }
void stand_in_hide_green_streams(int device) { devices[device].hides_green_streams = true; }
size_t stand_in_green_launches(int device) { return devices[device].green.launches; }
size_t stand_in_green_grid(int device) { return devices[device].green.last_grid; }
void stand_in_occupy(int device, double ms) {
  const std::lock_guard lock(mutex);
  devices[device].clock_ms += ms;
}
void stand_in_lag(int device, bool on) { devices[device].lags = on; }
void stand_in_hold_compiles(bool on) { holds_compiles = on; }
int stand_in_compiles_under_way() { return compiles_under_way; }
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
  const int capability = capability_of(device);
  enum { kCount = 16, kL2Bytes = 38, kMajor = 75, kMinor = 76, kSharedOptIn = 97 };
  if (attribute == kCount) return give(value, kMultiprocessors);
  if (attribute == kL2Bytes) return give(value, 50 << 20);
  if (attribute == kSharedOptIn) return give(value, (capability == 90 ? 227 : 163) << 10);
  REQUIRE(attribute == kMajor || attribute == kMinor);
  return give(value, attribute == kMajor ? capability / 10 : capability % 10);
}

int cuDevicePrimaryCtxRetain(Context** context, int device) {
  return give(context, &devices[device].primary);
}
int cuCtxGetCurrent(Context** found) { return give(found, context()); }
int cuCtxGetDevice(int* device) {
  return current() ? give(device, current() - devices) : kInvalidContext;
}
int cuCtxGetDevResource(Context* context, unsigned* resource, int kind) {
  enum { kSm = 1, kCountWord = 24 };
  REQUIRE(kind == kSm);
  return give(resource, kind) + give(resource + kCountWord, context->multiprocessors);
}
int cuCtxFromGreenCtx(Context** context, Context* green) { return give(context, green); }
int cuCtxPushCurrent_v2(Context* context) { return contexts.push_back(context), 0; }
int cuCtxPopCurrent_v2(Context** popped) { return give(popped, context()), contexts.pop_back(), 0; }
int cuCtxSynchronize() {
  IN_CONTEXT;
  // Only the primary context waits for the others too.
  REQUIRE(!capturing && context() == &current()->primary);
  current()->counts.waits++;
  return give(&current()->finished, current()->counts.launches);
}
int cuThreadExchangeStreamCaptureMode(int* mode) { return std::swap(*mode, capture_mode), 0; }
int cuStreamIsCapturing(Stream* stream, int* status) {
  IN_CONTEXT;
  return give(status, capturing = is_capturing(stream));
}
int cuStreamGetCtx(Stream* stream, Context** found) {
  if (stream && stream->is_green && devices[stream->ordinal].hides_green_streams)
    return kNotSupported;
  return context_of(stream) ? give(found, context_of(stream)) : kInvalidContext;
}
int cuStreamGetGreenCtx(Stream* stream, Context** found) {
  return give(found, stream->is_green ? context_of(stream) : nullptr);
}

int cuLibraryLoadData(Library** library, const char* code, void*, void*, unsigned, void*, void*,
                      unsigned) {
  IN_CONTEXT;
  REQUIRE(capture_mode != kGlobalMode);
  current()->counts.loaded++;
  return give(library, new Library{current(), code});
}
int cuLibraryGetKernel(Library** kernel, Library* library, const char* name) {
  REQUIRE(library->source.find(name) != std::string::npos);
  return give(kernel, library);
}
int cuKernelSetAttribute(int attribute, int value, Library* kernel, int device) {
  enum { kMaxDynamicShared = 8 };
  REQUIRE(kernel->device == &devices[device]);
  return attribute == kMaxDynamicShared ? give(&kernel->shared_limit, value) : 0;
}
int cuKernelGetFunction(void** function, Library* kernel) {
  IN_CONTEXT;
  REQUIRE(capture_mode != kGlobalMode &&
          runs_on(kernel->source, capability_of(current() - devices)));
  return current()->out_of_memory ? 2 : give(function, nullptr);
}
int cuLibraryUnload(Library* library) {
  const std::lock_guard lock(mutex);
  REQUIRE(!library->unloaded && !library->in_graph);
  REQUIRE(library->last_launch <= library->device->finished);
  library->device->counts.loaded--;
  return give(&library->unloaded, true);
}

int cuLaunchKernelEx(const LaunchConfig* config, Library* function, void** arguments,
                     void** extra) {
  enum { kClusterDimension = 4, kProgrammaticSerialization = 6 };
  IN_CONTEXT;
  Context& context = *context_of(config->stream);
  Device& device = *context.device;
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
    // A block that is planned for another GPU may ask for more than it uses.
    const auto used_bytes = constant(*function, " SHARED_BYTES = ");
    REQUIRE(config->shared_bytes == used_bytes ||
            (getenv("NAIAD_PLAN_AS") && config->shared_bytes > used_bytes));
    REQUIRE(config->grid[0] % cluster == 0);
  } else {
    const auto* flush = static_cast<const uintptr_t*>(arguments[0]);
    REQUIRE(is_in_workspace(config->stream, flush[0], 16 * flush[1]));
  }
  context.launches++;
  context.last_grid = config->grid[0];
  function->in_graph |= is_capturing(config->stream);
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
  REQUIRE(is_in_workspace(stream, to, bytes));
  REQUIRE(from && to % 256 == from % 256 && !is_capturing(stream));
  return 0;
}

int cuEventCreate(Event** event, unsigned) { return give(event, new Event{context()}); }
int cuEventDestroy_v2(Event* event) { return delete event, 0; }
int cuEventRecord(Event* event, Stream* stream) {
  IN_CONTEXT;
  REQUIRE(!is_capturing(stream) && event->context == context_of(stream));
  return give(&event->ms, current()->clock_ms);
}
int cuEventQuery(Event*) {
  IN_CONTEXT;
  REQUIRE(capture_mode != kGlobalMode);
  return current()->lags ? kNotReady : 0;
}
int cuEventSynchronize(Event*) {
  IN_CONTEXT;
  REQUIRE(capture_mode != kGlobalMode);
  return current()->counts.waits++, 0;
}
int cuEventElapsedTime(float* ms, Event* start, Event* end) {
  return give(ms, end->ms - start->ms);
}

int nvrtcVersion(int* major, int* minor) { return give(major, NVRTC_MAJOR) + give(minor, 0); }
int nvrtcGetNumSupportedArchs(int* count) { return give(count, std::size(kKnownCapabilities)); }
int nvrtcGetSupportedArchs(int* list) { return std::ranges::copy(kKnownCapabilities, list), 0; }
int nvrtcCreateProgram(Program** program, const char* source, const char*, int, const char* const*,
                       const char* const*) {
  return give(program, new Program{source});
}
int nvrtcDestroyProgram(Program** program) { return delete *program, 0; }
int nvrtcCompileProgram(Program* program, int, const char* const* options) {
  program->architecture = std::strchr(options[0], '=') + 1;
  REQUIRE(std::ranges::count(kKnownCapabilities, capability_in(program->architecture)));
  static const CompilerState state;
  const auto is_cancelled = [&] { return program->is_cancelled && program->is_cancelled(0, 0); };
  ++compiles_under_way;
  while (holds_compiles && !is_cancelled())
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  --compiles_under_way;
  return is_cancelled() ? kCancelled : 0;
}
int nvrtcSetFlowCallback(Program* program, int (*callback)(void*, void*), void*) {
  return give(&program->is_cancelled, callback);
}
int nvrtcGetProgramLogSize(Program*, size_t* size) { return give(size, 1); }
int nvrtcGetProgramLog(Program*, char* log) { return give(log, '\0'); }
int nvrtcGetCUBINSize(Program* program, size_t* size) {
  return give(size, code_of(program, "sm_").size() + 1);
}
int nvrtcGetCUBIN(Program* program, char* code) {
  return std::strcpy(code, code_of(program, "sm_").c_str()), 0;
}
int nvrtcGetPTXSize(Program* program, size_t* size) {
  return give(size, code_of(program, "compute_").size() + 1);
}
int nvrtcGetPTX(Program* program, char* code) {
  return std::strcpy(code, code_of(program, "compute_").c_str()), 0;
}

}  // extern "C"
