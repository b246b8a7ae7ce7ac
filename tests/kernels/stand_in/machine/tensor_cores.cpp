// The matrix instructions and their loads, with the fragment layouts of the PTX manual.
#include <cstring>

#include "machine.h"

namespace stand_in {
namespace {

constexpr int MAX_DEPTH = 16;
constexpr int MAX_COLUMNS = 256;

// A factor as `[depth][outer]`, so that the product's inner loop is contiguous.
template <int OUTER>
using Matrix = float[MAX_DEPTH][OUTER];

int depth_of(Format format) { return format == Format::tf32 ? 8 : 16; }

float widen_half(Format format, u16 bits) {
  return format == Format::bf16 ? widen(bf16{bits}) : widen(f16{bits});
}

// Puts the values of a row's `word`th 32 bits in their place.
template <int OUTER>
void place(Matrix<OUTER>& matrix, Format format, int outer, int word, u32 bits) {
  if (format == Format::tf32) {
    matrix[word][outer] = __uint_as_float(bits & 0xffffe000);
  } else {
    matrix[2 * word][outer] = widen_half(format, bits);
    matrix[2 * word + 1][outer] = widen_half(format, bits >> 16);
  }
}

// A thread's fragment of the first factor. Each warp has 16 rows.
template <int OUTER>
void place_fragment(Matrix<OUTER>& a, Format format, int thread, const Unit& unit) {
  const int row = thread / WARP * 16 + thread % WARP / 4;
  for (int i = 0; i < 4; ++i) place(a, format, row + i % 2 * 8, thread % 4 + i / 2 * 4, unit.at[i]);
}

template <int ROWS, int COLUMNS, class Sums>
void multiply(const Matrix<ROWS>& a, const Matrix<COLUMNS>& b, Format format, int columns,
              Sums sums_of) {
  for (int row = 0; row < ROWS; ++row) {
    for (int first = 0; first < columns; first += 8) {
      float products[8] = {};
      for (int k = 0; k < depth_of(format); ++k) {
        for (int i = 0; i < 8; ++i) products[i] += a[k][row] * b[k][first + i];
      }
      for (int i = 0; i < 8; ++i) {
        float* sums = sums_of(row / 16 * WARP + row % 8 * 4 + i / 2);
        sums[first / 2 + row / 8 % 2 * 2 + i % 2] += products[i];
      }
    }
  }
}

template <class Operands>
Operands& operands_of(const Thread& thread) {
  if (thread.ended) fail("thread %u has ended, but its whole warp must take part", thread.index);
  return *static_cast<Operands*>(thread.operands);
}

// Reads the factor that a descriptor names.
template <int OUTER>
void read_factor(Matrix<OUTER>& matrix, Format format, int extent, u64 descriptor,
                 bool transposed) {
  if (descriptor & 0x3fffc000c000c000) fail("the descriptor %016llx has stray bits", descriptor);
  const auto field = [&](int shift) { return u32(descriptor >> shift & 0x3fff) * 16; };
  const u32 start = field(0), leading = field(16), stride = field(32);
  const u32 mode = descriptor >> 62;
  const u32 row_bytes = mode ? 256 >> mode : 16;
  if (mode && !transposed && start % row_bytes + 32 > row_bytes) {
    fail("the depth that starts at %u leaves its swizzled row", start);
  }
  for (int i = 0; i < 2 * extent; ++i) {
    if (transposed) {
      const u32 k = i % 16, outer = i / 16 * 8;
      const u32 offset = k % 8 * row_bytes + k / 8 * (mode ? stride : leading) +
                         outer * 2 % row_bytes + outer * 2 / row_bytes * (mode ? leading : stride);
      const auto* unit =
          reinterpret_cast<const u16*>(async_unit(swizzle(start + offset, row_bytes)));
      for (int j = 0; j < 8; ++j) matrix[k][outer + j] = widen_half(format, unit[j]);
    } else {
      const u32 outer = i / 2, half = i % 2;
      const u32 offset = outer % 8 * row_bytes + outer / 8 * stride + half * (mode ? 16 : leading);
      const auto* unit =
          reinterpret_cast<const u32*>(async_unit(swizzle(start + offset, row_bytes)));
      for (int j = 0; j < 4; ++j) place(matrix, format, outer, 4 * half + j, unit[j]);
    }
  }
}

void run_oldest_batch(Thread* threads) {
  for (unsigned i = 0; i < WARPGROUP; ++i) {
    if (threads[i].batches.size() != threads[0].batches.size() ||
        threads[i].batches[0].size() != threads[0].batches[0].size()) {
      fail("threads %u and %u issued different batches", threads[0].index, threads[i].index);
    }
  }
  for (size_t step = 0; step < threads[0].batches[0].size(); ++step) {
    static Matrix<64> a;
    static Matrix<MAX_COLUMNS> b;
    float* sums[WARPGROUP];
    const Wgmma& first = threads[0].batches[0][step];
    for (unsigned i = 0; i < WARPGROUP; ++i) {
      const Wgmma& own = threads[i].batches[0][step];
      if (own.a != first.a || own.b != first.b) fail("a warpgroup's descriptors differ");
      if (own.a_in_registers) place_fragment(a, own.format, i, own.a_registers);
      sums[i] = own.sums;
      if (own.replaces_sums) memset(own.sums, 0, own.columns / 2 * sizeof(float));
    }
    if (!first.a_in_registers) read_factor(a, first.format, 64, first.a, first.a_transposed);
    read_factor(b, first.format, first.columns, first.b, first.b_transposed);
    multiply(a, b, first.format, first.columns, [&](int thread) { return sums[thread]; });
  }
  for (unsigned i = 0; i < WARPGROUP; ++i) threads[i].batches.pop_front();
}

bool gather_warpgroup(const char* instruction) {
  return pass(self->block->warpgroup_gates[self->index / WARPGROUP], WARPGROUP, instruction);
}

struct Matrices {
  u32 row_address;
  Vector<u16, 8> halves;
};

Unit move_matrices(const char* instruction, u32 row_address, Unit unit, bool transposed,
                   Use access) {
  Matrices own{row_address, __builtin_bit_cast(Vector<u16, 8>, unit)};
  u8* own_row = shared_at(*self->block, row_address, sizeof(Unit), sizeof(Unit));
  if (access == Use::write) note_store(own_row, sizeof(Unit));
  if (Thread* lanes = converge(instruction, &own)) {
    for (unsigned lane = 0; lane < WARP; ++lane) {
      const u32 address = operands_of<Matrices>(lanes[lane]).row_address;
      auto* values = reinterpret_cast<u16*>(self->block->shared + address - SHARED_START);
      for (unsigned column = 0; column < 8; ++column) {
        const unsigned i = transposed ? column * 8 + lane % 8 : lane % 8 * 8 + column;
        u16& held = operands_of<Matrices>(lanes[i / 2]).halves.at[lane / 8 * 2 + i % 2];
        access == Use::read ? held = values[column] : values[column] = held;
      }
    }
  }
  return __builtin_bit_cast(Unit, own.halves);
}

}  // namespace

void mma(Format format, float* sums, const Unit& a, u32 b0, u32 b1) {
  struct Fragments {
    float* sums;
    Unit a;
    u32 b[2];
  } own{sums, a, {b0, b1}};
  Thread* lanes = converge("mma", &own);
  if (!lanes) return;
  Matrix<16> whole_a;
  Matrix<8> whole_b;
  for (unsigned lane = 0; lane < WARP; ++lane) {
    const Fragments& theirs = operands_of<Fragments>(lanes[lane]);
    place_fragment(whole_a, format, lane, theirs.a);
    for (int i = 0; i < 2; ++i) place(whole_b, format, lane / 4, lane % 4 + 4 * i, theirs.b[i]);
  }
  multiply(whole_a, whole_b, format, 8,
           [&](int lane) { return operands_of<Fragments>(lanes[lane]).sums; });
}

void wgmma_issue(const Wgmma& instruction) {
  const int columns = instruction.columns;
  if (columns % 8 || columns > MAX_COLUMNS) fail("no wgmma has %d columns", columns);
  if (!self->began_wgmma) fail("wgmma with no wgmma_begin before it");
  self->open_batch.push_back(instruction);
}

void wgmma_wait(unsigned pending) {
  if (self->batches.size() <= pending || !gather_warpgroup("wgmma_wait")) return;
  while (self->batches.size() > pending) run_oldest_batch(self - self->index % WARPGROUP);
}

// A warpgroup that asks for more than the others give up would wait for ever.
void set_registers(int registers) {
  if (registers % 8 || registers < 24 || registers > 256) fail("%d registers", registers);
  if (!gather_warpgroup("setmaxnreg")) return;
  self->block->warpgroup_registers[self->index / WARPGROUP] = registers;
  unsigned total = 0;
  for (int taken : self->block->warpgroup_registers) total += taken * WARPGROUP;
  const unsigned pool = 65536 / launch.threads / 8 * 8 * launch.threads;
  if (total > pool) fail("the warpgroups want %u registers, of at most %u", total, pool);
}

}  // namespace stand_in

using namespace stand_in;

void wgmma_begin() { self->began_wgmma = true; }

void wgmma_commit() {
  self->batches.push_back(std::move(self->open_batch));
  self->open_batch.clear();
}

Unit load_matrices(u32 row_address) {
  return move_matrices("ldmatrix", row_address, {}, false, Use::read);
}

Unit load_matrices_transposed(u32 row_address) {
  return move_matrices("ldmatrix.trans", row_address, {}, true, Use::read);
}

void store_matrices(u32 row_address, const Unit& unit) {
  move_matrices("stmatrix", row_address, unit, false, Use::write);
}

void store_matrices_transposed(u32 row_address, const Unit& unit) {
  move_matrices("stmatrix.trans", row_address, unit, true, Use::write);
}
