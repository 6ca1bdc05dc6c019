// Times an MPI collective on floats exactly as `symwin bench` times its own on the CPU.
// Usage: mpi OPERATION BYTES...   Prints the microseconds of a call for each size.
// The operation "floor" is a ring with nothing but the one copy by the kernel, and no waiting.
#define _GNU_SOURCE
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

enum { kRepeats = 9 };
enum Operation {
  kAllReduce, kReduce, kReduceScatter, kBroadcast, kAllGather, kGather, kScatter, kAllToAll, kRing, kFloor
};
static const char* const kNames[] = {"all_reduce", "reduce",  "reduce_scatter", "broadcast", "all_gather",
                                     "gather",     "scatter", "all_to_all",     "ring",      "floor"};
static int rank, size;
static struct Source { pid_t process; struct iovec x; } source;

static void call(enum Operation operation, float* x, float* out, int count, int root) {
  MPI_Comm all = MPI_COMM_WORLD;
  int part = (count + size - 1) / size;
  switch (operation) {
    case kAllReduce: MPI_Allreduce(MPI_IN_PLACE, x, count, MPI_FLOAT, MPI_SUM, all); break;
    case kReduce: MPI_Reduce(x, out, count, MPI_FLOAT, MPI_SUM, root, all); break;
    case kReduceScatter: MPI_Reduce_scatter_block(x, out, part, MPI_FLOAT, MPI_SUM, all); break;
    case kBroadcast: MPI_Bcast(x, count, MPI_FLOAT, root, all); break;
    case kAllGather: MPI_Allgather(x, part, MPI_FLOAT, out, part, MPI_FLOAT, all); break;
    case kGather: MPI_Gather(x, part, MPI_FLOAT, out, part, MPI_FLOAT, root, all); break;
    case kScatter: MPI_Scatter(x, part, MPI_FLOAT, out, part, MPI_FLOAT, root, all); break;
    case kAllToAll: MPI_Alltoall(x, part, MPI_FLOAT, out, part, MPI_FLOAT, all); break;
    case kRing:
      MPI_Sendrecv(x, count, MPI_FLOAT, (rank + 1) % size, 0, out, count, MPI_FLOAT,
                   (rank + size - 1) % size, 0, all, MPI_STATUS_IGNORE);
      break;
    case kFloor:
      if (process_vm_readv(source.process, &(struct iovec){out, source.x.iov_len}, 1, &source.x, 1, 0) < 0) {
        perror("process_vm_readv"), MPI_Abort(all, 1);
      }
  }
}

static int ascending(const void* a, const void* b) {
  return (*(const double*)a > *(const double*)b) - (*(const double*)a < *(const double*)b);
}

// In huge pages where there are any, as symwin's arrays are.
static float* zeros(long bytes) {
  enum { kHugePage = 2 << 20 };
  bytes = (bytes / kHugePage + 1) * kHugePage;
  void* memory = aligned_alloc(kHugePage, bytes);
  madvise(memory, bytes, MADV_HUGEPAGE);
  return memset(memory, 0, bytes);
}

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  enum Operation operation = kAllReduce;
  while (strcmp(kNames[operation], argv[1]) != 0) {
    if (++operation > kFloor) MPI_Abort(MPI_COMM_WORLD, 2);
  }
  for (int i = 2; i < argc; ++i) {
    long bytes = atol(argv[i]), calls = (32 << 20) / (bytes + 4096) / size;
    if (calls < 2) calls = 2;
    float *x = zeros(bytes), *out = zeros(bytes);
    source = (struct Source){getpid(), {x, bytes}};
    MPI_Sendrecv_replace(&source, sizeof source, MPI_BYTE, (rank + 1) % size, 0, (rank + size - 1) % size, 0,
                         MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    double times[kRepeats];
    int root = 0;
    call(operation, x, out, bytes / 4, root);
    for (int repeat = 0; repeat < kRepeats; ++repeat) {
      MPI_Barrier(MPI_COMM_WORLD);
      double start = MPI_Wtime();
      for (long k = 0; k < calls; ++k) call(operation, x, out, bytes / 4, root = root + 1 == size ? 0 : root + 1);
      times[repeat] = (MPI_Wtime() - start) / calls * 1e6;
    }
    qsort(times, kRepeats, sizeof *times, ascending);
    MPI_Allreduce(MPI_IN_PLACE, &times[kRepeats / 2], 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    if (rank == 0) printf("%f\n", times[kRepeats / 2]);
    free(x), free(out);
  }
  return MPI_Finalize();
}
