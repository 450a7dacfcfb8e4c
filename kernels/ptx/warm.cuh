// Pulls data into L1 ahead of its use.
#pragma once
#include "ptx/memory.cuh"

// The kernel says where a word can be written that nobody reads.
DEVICE u32 unread_shared_word();

// A copy that goes through L1 and holds no register. Call finish_async_copies before the block exits.
DEVICE void warm_cache(const void* address) { copy_word_async_if(true, unread_shared_word(), address); }
