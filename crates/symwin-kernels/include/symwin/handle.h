/* What a kernel gets for a window, a signal or a communicator. It is plain data, passed by value,
 * and the same in every language. Kernels use it through the types of symwin/device.cuh.
 * Its size is fixed for good, and its fields are not for callers. */
#ifndef SYMWIN_HANDLE_H
#define SYMWIN_HANDLE_H

#define SYMWIN_HANDLE_VERSION 1
/* Every pair of mapped ranks has native atomics. */
#define SYMWIN_HANDLE_ATOMICS 1
/* On a communicator's handle: its hosts differ in their number of ranks, so it has no rails. */
#define SYMWIN_HANDLE_UNEVEN 2

typedef struct symwin_handle {
  /* The part of rank r begins at base + r * stride. With no stride, base is a table of addresses. */
  unsigned long long base, stride;
  /* The range of each part that the handle stands for. */
  unsigned long long offset, bytes;
  /* Where waits find their time limit, and report. */
  unsigned long long watch;
  /* Loads and stores reach `mapped` ranks, from `first_mapped` on. */
  unsigned short rank, size, first_mapped, mapped;
  /* Calls on a handle of any other version, such as a zeroed one, do nothing. */
  unsigned char version, flags;
  unsigned short contexts;
  /* Names the memory on every rank. */
  unsigned id;
} symwin_handle;

#endif
