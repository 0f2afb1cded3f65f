// Runs a grid one block at a time, with a fiber for each thread of a block.
// Fibers are made with ucontext and switched with _setjmp, which is portable and makes no system
// call. A warp runs alone up to the next barrier, so a missing barrier gives a wrong result in at
// least one of the two thread orders.
#undef _FORTIFY_SOURCE  // Its longjmp refuses to change stacks.
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include "cuda.h"

Dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace {

enum State { READY, AT_SHUFFLE, AT_BARRIER, DONE };
constexpr unsigned WARP = 32, MAX_THREADS = 1024, STACK_BYTES = 128 << 10;

struct Fiber { jmp_buf registers; State state; bool exists; } fibers[MAX_THREADS];
jmp_buf scheduler, launcher;
void (*kernel)(Argument*);
Argument* arguments;
unsigned long long offered[WARP], exchanged[WARP];
const char* problem;

void suspend(State state) {
  Fiber& self = fibers[threadIdx.x];
  self.state = state;
  if (!_setjmp(self.registers)) _longjmp(scheduler, 1);
}

void fiber_main() {
  for (;;) {
    kernel(arguments);
    suspend(DONE);
  }
}

void resume(unsigned thread) {
  threadIdx.x = thread;
  Fiber& fiber = fibers[thread];
  if (_setjmp(scheduler)) return;
  if (fiber.exists) _longjmp(fiber.registers, 1);
  static ucontext_t start;
  getcontext(&start);
  static void* stacks[MAX_THREADS];
  start.uc_stack.ss_sp = stacks[thread] = stacks[thread] ? stacks[thread] : malloc(STACK_BYTES);
  start.uc_stack.ss_size = STACK_BYTES;
  fiber.exists = true;
  makecontext(&start, fiber_main, 0);
  setcontext(&start);
}

unsigned nth(unsigned i, unsigned count, bool reverse) { return reverse ? count - 1 - i : i; }

unsigned count_in(State state, unsigned first, unsigned count) {
  unsigned found = 0;
  for (unsigned i = 0; i < count; ++i) found += fibers[first + i].state == state;
  return found;
}

void run_warp(unsigned first, bool reverse) {
  for (;;) {
    for (unsigned i = 0; i < WARP; ++i) resume(first + nth(i, WARP, reverse));
    unsigned shuffling = count_in(AT_SHUFFLE, first, WARP);
    if (shuffling && shuffling < WARP) problem = "not every lane of a warp reaches a shuffle";
    if (shuffling < WARP) return;
    memcpy(exchanged, offered, sizeof offered);
  }
}

void run_block(bool reverse) {
  unsigned warps = blockDim.x / WARP;
  while (!problem) {
    for (unsigned i = 0; i < warps; ++i) run_warp(nth(i, warps, reverse) * WARP, reverse);
    unsigned done = count_in(DONE, 0, blockDim.x);
    if (done == blockDim.x) return;
    if (done && !problem) problem = "a thread returns before a barrier";
  }
}

}  // namespace

extern "C" {

void emulator_barrier() { suspend(AT_BARRIER); }

unsigned long long emulator_shuffle(unsigned long long bits, unsigned source_lane) {
  offered[threadIdx.x % WARP] = bits;
  suspend(AT_SHUFFLE);
  return exchanged[source_lane];
}

// Kernels are built with -fsanitize=alignment, which calls this.
void __ubsan_handle_type_mismatch_v1(void*, void*) {
  problem = "a misaligned access";
  _longjmp(launcher, 1);  // The access itself could crash the process.
}

// Returns what went wrong, or null.
const char* emulator_launch(void (*entry)(Argument*), Argument* given, unsigned grid,
                            unsigned block, bool cooperative, bool reverse, char* shared,
                            unsigned long shared_bytes) {
  kernel = entry, arguments = given, problem = nullptr;
  gridDim = {grid, 1, 1}, blockDim = {block, 1, 1};
  _setjmp(launcher);
  for (unsigned i = 0; i < grid && !problem; ++i) {
    blockIdx.x = nth(i, grid, reverse);
    if (cooperative) {
      memset(shared, 0xff, shared_bytes);
      run_block(reverse);
    } else {
      for (unsigned j = 0; j < block; ++j) threadIdx.x = nth(j, block, reverse), entry(given);
    }
  }
  if (problem)
    for (Fiber& fiber : fibers) fiber.exists = false;
  return problem;
}
}
