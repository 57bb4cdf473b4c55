// A test double of XRT's C API. Unlike the no-op driver it computes, and a buffer's device side is separate
// memory that only a sync reaches, so a missed sync gives wrong numbers. Misuse is counted in `card_faults`.

#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "scale_add.cpp"  // the example kernel, compiled for the host

extern "C" {
// Switches for the tests.
long card_refuses_user_pointers, card_capacity, card_end_state;
// What happened.
long card_host_bank = -1;  // It takes only host_only buffers, which are never the caller's pages.
long card_faults, card_open_handles, card_wraps, card_used_bytes;
}

namespace {

const int kCompleted = 4, kTimedOut = 8, kMaxArguments = 12;

struct Buffer {
  char *host, *pinned, *device;
  size_t size;
  unsigned bank;
  bool user_pointer, sub_buffer, running;
};

union Value {
  Buffer* buffer;
  uint64_t bits;
  float as_float;
  double as_double;
};

struct Kernel {
  const char* name;
  const char* kinds;  // for each argument: buffer, stream, float, double, 4 or 8 bytes of integer
  void (*body)(const Value*);
};

struct Run {
  const Kernel* kernel;
  Value values[kMaxArguments];
  bool is_set[kMaxArguments], running;
};

template <typename T>
T* on_device(Value value) {
  return reinterpret_cast<T*>(value.buffer->device);
}

const Kernel kKernels[] = {
    {"scale_add", "bbbf4",
     [](const Value* v) {
       scale_add(on_device<float>(v[0]), on_device<float>(v[1]), on_device<float>(v[2]), v[3].as_float, v[4].bits);
     }},
    {"add_in_place", "sb44",
     [](const Value* v) {
       for (uint32_t i = 0; i < uint32_t(v[3].bits); ++i) on_device<int32_t>(v[1])[i] += int32_t(v[2].bits);
     }},
    {"narrow_scalars", "b44f44",
     [](const Value* v) {
       for (int i = 0; i < 5; ++i) on_device<uint32_t>(v[0])[i] = v[i + 1].bits;
     }},
    {"wide_scalars", "b88d",
     [](const Value* v) {
       for (int i = 0; i < 3; ++i) on_device<uint64_t>(v[0])[i] = v[i + 1].bits;
     }},
};

int fault(const char* what) {
  fprintf(stderr, "XRT double: %s\n", what);
  ++card_faults;
  return -1;
}

template <typename T>
T* opened(T value) {
  ++card_open_handles;
  return new T(value);
}

template <typename T>
int closed(T* handle) {
  --card_open_handles;
  delete handle;
  return 0;
}

void set_running(Run* run, bool running) {
  run->running = running;
  for (int i = 0; run->kernel->kinds[i]; ++i)
    if (run->kernel->kinds[i] == 'b') run->values[i].buffer->running = running;
}

Buffer* allocate(char* user, size_t size, unsigned bank) {
  if (!size || (card_capacity && card_used_bytes + long(size) > card_capacity)) return nullptr;
  card_used_bytes += size;
  char* host = user ? user : static_cast<char*>(calloc(size, 1));
  // A driver pins pages, not addresses. A second mapping of shared pages likewise outlives the first.
  void* pinned = user ? mremap(user, 0, size, MREMAP_MAYMOVE) : MAP_FAILED;
  char* device = static_cast<char*>(memset(malloc(size), 0xEE, size));
  return opened(Buffer{host, pinned == MAP_FAILED ? host : static_cast<char*>(pinned), device, size, bank, !!user});
}

}  // namespace

extern "C" {

void* xrtDeviceOpen(unsigned index) { return index == 0 ? opened(0) : nullptr; }
void* xrtDeviceOpenByBDF(const char* address) { return xrtDeviceOpen(strcmp(address, "0000:3b:00.1") != 0); }
int xrtDeviceLoadXclbinFile(void*, const char* path) { return access(path, R_OK); }
int xrtDeviceGetXclbinUUID(void*, char*) { return 0; }
int xrtDeviceClose(int* device) { return closed(device); }

void* xrtPLKernelOpen(void*, const char*, const char* name) {
  for (const Kernel& kernel : kKernels)
    if (strncmp(kernel.name, name, strcspn(name, ":")) == 0) return opened(kernel);
  return nullptr;
}
int xrtKernelArgGroupId(Kernel* kernel, int index) { return kernel->kinds[index] == 'b' ? index % 2 : -1; }
int xrtKernelClose(Kernel* kernel) { return closed(kernel); }

void* xrtRunOpen(Kernel* kernel) { return opened(Run{kernel}); }

int xrtRunSetArg(Run* run, int index, ...) {
  Value value{};
  va_list rest;
  va_start(rest, index);
  switch (run->kernel->kinds[index]) {
    case 'b': value.buffer = va_arg(rest, Buffer*); break;
    case 'f': value.as_float = va_arg(rest, double); break;
    case 'd': value.as_double = va_arg(rest, double); break;
    case '4': value.bits = va_arg(rest, uint32_t); break;
    case '8': value.bits = va_arg(rest, uint64_t); break;
    default: fault("a stream was set");
  }
  va_end(rest);
  if (run->running) return fault("an argument was set during a run");
  if (run->kernel->kinds[index] == 'b' && int(value.buffer->bank) != index % 2) return fault("wrong bank");
  run->values[index] = value;
  run->is_set[index] = true;
  return 0;
}

// As pyxrt sets a scalar: four bytes, whatever the argument's type.
int cardSetArgBytes(Run* run, int index, uint32_t bits) {
  run->values[index].bits = bits;
  run->is_set[index] = true;
  return 0;
}

int xrtRunStart(Run* run) {
  if (run->running) return fault("a run was started twice");
  for (int i = 0; run->kernel->kinds[i]; ++i)
    if (run->kernel->kinds[i] != 's' && !run->is_set[i]) return fault("an argument is unset");
  set_running(run, true);
  return 0;
}

// The kernel's work is done here, so that a missed wait gives wrong numbers too.
int xrtRunWaitFor(Run* run, unsigned milliseconds) {
  if (!milliseconds) fault("a wait has no timeout");
  if (card_end_state == kTimedOut) return kTimedOut;
  if (run->running) {
    run->kernel->body(run->values);
    set_running(run, false);
  }
  return card_end_state ? card_end_state : kCompleted;
}

int xrtRunClose(Run* run) {
  if (run->running) set_running(run, false);
  return closed(run);
}

void* xrtBOAlloc(void*, size_t size, uint64_t flags, unsigned bank) {
  if ((flags == 1u << 29) != (long(bank) == card_host_bank)) fault("wrong flags for this bank");
  // Without DMA there are no user pointers, and sizes are multiples of 64.
  return card_refuses_user_pointers && size % 64 ? nullptr : allocate(nullptr, size, bank);
}

void* xrtBOAllocUserPtr(void*, char* pages, size_t size, uint64_t, unsigned bank) {
  ++card_wraps;
  if (long(bank) == card_host_bank) fault("a user pointer in a host bank");
  if (card_refuses_user_pointers || uintptr_t(pages) % getpagesize()) return nullptr;
  return allocate(pages, size, bank);
}

void* xrtBOSubAlloc(Buffer* whole, size_t size, size_t offset) {
  if (offset + size > whole->size) return nullptr;
  return opened(Buffer{whole->host + offset, whole->pinned + offset, whole->device + offset, size, whole->bank,
                       false, true});
}

void* xrtBOMap(Buffer* buffer) { return buffer->host; }

int xrtBOSync(Buffer* buffer, int from_device, size_t size, size_t offset) {
  if (!size || offset + size > buffer->size) return fault("a sync is empty or too large");
  if (buffer->running) return fault("a buffer was synced during a run");
  char *host = buffer->pinned + offset, *device = buffer->device + offset;
  memcpy(from_device ? host : device, from_device ? device : host, size);
  return 0;
}

int xrtBOFree(Buffer* buffer) {
  if (buffer->running) return fault("a buffer was freed during a run");
  if (!buffer->sub_buffer) {
    card_used_bytes -= buffer->size;
    free(buffer->device);
    if (buffer->pinned != buffer->host) munmap(buffer->pinned, buffer->size);
    if (!buffer->user_pointer) free(buffer->host);
  }
  return closed(buffer);
}

}  // extern "C"
