// A ring shift from inside a kernel, as a whole program with no Python:
//
//   nvcc -std=c++17 -arch=native shift.cu $(symwin info --cflags --libs) -o shift
//   symwin run -n 2 --mps -- ./shift
#include <symwin.h>

#include <cstdio>
#include <cstdlib>
#include <symwin/device.cuh>

__global__ void shift(sw::Comm comm, sw::Window<float> outbox, sw::Window<float> inbox, sw::Signal ready, int n) {
  sw::Block block;
  int next = (comm.rank() + 1) % comm.size();
  inbox.at(next).put(block, 0, outbox.slice(0, n), ready);
  if (!ready.wait(block)) return;  // on a timeout the host gets the error
  for (int i = block.index(); i < n; i += block.size()) outbox.local()[i] = inbox.local()[i] + 10;
  comm.barrier(block);  // the inbox may be written again
}

static void check(symwin_status status) {
  if (status == SYMWIN_OK) return;
  std::fprintf(stderr, "%s\n", symwin_last_error());
  std::exit(1);
}

int main() {
  constexpr int n = 1000;
  symwin_config config = SYMWIN_CONFIG_INIT;
  config.device = "cuda";
  symwin_comm* comm;
  check(symwin_init(&config, &comm));
  cudaSetDevice(symwin_device(comm));

  symwin_window *outbox, *inbox;
  symwin_signals* ready;
  symwin_device_comm* device_comm;
  check(symwin_window_create(comm, n, SYMWIN_FLOAT32, &outbox));
  check(symwin_window_create(comm, n, SYMWIN_FLOAT32, &inbox));
  check(symwin_signals_create(comm, 1, &ready));
  check(symwin_device_comm_create(comm, /*barriers=*/1, /*counters=*/0, /*contexts=*/1, &device_comm));

  sw::Comm team;
  sw::Window<float> out, in;
  sw::Signal signal;
  check(symwin_device_comm_handle(device_comm, &team.handle));
  check(symwin_window_handle(outbox, &out.handle));
  check(symwin_window_handle(inbox, &in.handle));
  check(symwin_signals_handle(ready, &signal.handle));

  float values[n];
  for (float& value : values) value = symwin_rank(comm);
  cudaMemcpy(symwin_window_local(outbox), values, sizeof values, cudaMemcpyHostToDevice);
  for (int step = 0; step < 3; ++step) shift<<<1, 256>>>(team, out, in, signal, n);
  check(symwin_synchronize(comm, nullptr));
  cudaMemcpy(values, symwin_window_local(outbox), sizeof values, cudaMemcpyDeviceToHost);
  std::printf("rank %d has %.0f\n", symwin_rank(comm), values[n - 1]);

  check(symwin_close(comm));
  symwin_device_comm_free(device_comm);
  symwin_signals_free(ready);
  symwin_window_free(inbox);
  symwin_window_free(outbox);
}
