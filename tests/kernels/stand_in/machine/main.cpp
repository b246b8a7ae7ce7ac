// Runs the commands on standard input, then prints the bytes of each result in order.
//
//   buffer ADDRESS BYTES argument|result|scratch NAME\n
//   write ADDRESS BYTES\n<bytes>
//   launch BLOCKS THREADS CLUSTER SHARED_BYTES PARAMETER_BYTES LIBRARY\n<parameters>
#include <dlfcn.h>

#include <cstdio>
#include <cstring>

#include "common/hopper/marks.cuh"
#include "machine.h"

using namespace stand_in;

namespace {

void read_exactly(void* target, u64 bytes) {
  if (fread(target, 1, bytes, stdin) != bytes) fail("the input ends early");
}

// Blocks run one by one here, so only the first would answer a roll call. This answers for some of
// the others, in marks that are still NaN in every type.
void scatter_answers(u8* workspace, u64 bytes) {
  for (u64 word = 0; word < bytes / 8; ++word) {
    if (word * word % 7 < 3) reinterpret_cast<u64*>(workspace)[word] = HERE;
  }
}

}  // namespace

int main() {
  report_signals();
  std::vector<std::pair<u8*, u64>> results;
  alignas(64) static u8 parameters[4096];
  for (char line[4096], text[4096]; fgets(line, sizeof line, stdin);) {
    u64 address, bytes;
    char role[16];
    if (sscanf(line, "buffer %llu %llu %15s %s", &address, &bytes, role, text) == 4) {
      const bool writable = strcmp(role, "argument") != 0;
      u8* buffer = map_buffer(address, bytes, text, writable);
      if (writable) memset(buffer, 0xff, bytes);
      if (strcmp(role, "scratch") == 0) scatter_answers(buffer, bytes);
      if (strcmp(role, "result") == 0) results.emplace_back(buffer, bytes);
    } else if (sscanf(line, "write %llu %llu", &address, &bytes) == 2) {
      read_exactly(reinterpret_cast<void*>(address), bytes);
    } else if (sscanf(line, "launch %u %u %u %u %llu %[^\n]", &launch.blocks, &launch.threads,
                      &launch.cluster, &launch.shared_bytes, &bytes, text) == 6) {
      read_exactly(parameters, bytes);
      void* library = dlopen(text, RTLD_NOW);
      if (!library) fail("%s", dlerror());
      launch.entry = reinterpret_cast<void (*)(const void*)>(dlsym(library, "stand_in_entry"));
      launch.parameters = parameters;
      run_launch();
    } else {
      fail("unknown command: %s", line);
    }
  }
  for (const auto& [buffer, bytes] : results) fwrite(buffer, 1, bytes, stdout);
}
