// Stands in for XLA, so that a kernel can run on an emulated CPU. It is built against XLA's own header.
//
// Usage: harness OPERANDS FILE...  The first OPERANDS files are operands, and the rest are results. Each is
// mapped into memory, so a file that is named twice is updated in place.

#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "xla/ffi/api/c_api.h"

XLA_FFI_Error* handler(XLA_FFI_CallFrame*);
extern long zoo_threads;

static XLA_FFI_Error* num_threads(XLA_FFI_ThreadPool_NumThreads_Args* args) {
  *args->num_threads = zoo_threads;
  return NULL;
}

static XLA_FFI_Error* schedule(XLA_FFI_ThreadPool_Schedule_Args* args) {
  pthread_t thread;
  if (pthread_create(&thread, NULL, (void* (*)(void*))args->task, args->data)) abort();
  return NULL;
}

int main(int argc, char** argv) {
  int operands = atoi(argv[1]), count = argc - 2;
  XLA_FFI_Buffer buffers[count];
  void* pointers[count];
  for (int n = 0; n < count; n++) {
    int file = open(argv[n + 2], O_RDWR);
    buffers[n].data = mmap(NULL, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    pointers[n] = &buffers[n];
  }
  zoo_threads = 3;
  XLA_FFI_Api api = {.XLA_FFI_ThreadPool_NumThreads = num_threads, .XLA_FFI_ThreadPool_Schedule = schedule};
  XLA_FFI_CallFrame frame = {.api = &api, .args.args = pointers, .rets.rets = pointers + operands};
  return handler(&frame) != NULL;
}
