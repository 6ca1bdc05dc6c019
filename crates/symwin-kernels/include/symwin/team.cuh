// Teams say who cooperates in a call. Each member has an index below the team's size.
#pragma once

#include <symwin/arch.cuh>

namespace sw {

// One thread alone.
struct Thread {
  SW_FN u32 index() const { return 0; }
  SW_FN u32 size() const { return 1; }
  // A put or get copies words, which a compiler may assume not to be the caller's floats.
  SW_FN void sync() const { arch::thread_sync(); }
  SW_FN bool all(bool value) const { return value; }
};

// The threads of one warp, in a block of whole warps.
struct Warp {
  SW_FN u32 index() const { return arch::thread_index() % arch::kLanes; }
  SW_FN u32 size() const { return arch::kLanes; }
  SW_FN void sync() const { arch::warp_sync(); }
  SW_FN bool all(bool value) const { return arch::warp_all(value); }
};

// The threads of a block, with x running fastest.
struct Block {
  SW_FN u32 index() const { return arch::thread_index(); }
  SW_FN u32 size() const { return arch::thread_count(); }
  // Orders every member's earlier accesses before every member's later ones.
  SW_FN void sync() const { arch::block_sync(); }
  // A sync() that also tells whether `value` held for every member.
  SW_FN bool all(bool value) const { return arch::block_all(value); }
};

}  // namespace sw
