// Follows a kernel's source, which names its VidrialEntry, and hands the kernel to the runtime.
#pragma once

namespace vidrial::detail {

alignas(1024) __shared__ unsigned char memory[VidrialEntry::shared_bytes];

}  // namespace vidrial::detail

extern "C" [[gnu::visibility("default")]] const vidrial::emulator::Kernel vidrial_emulated_kernel{
    .run =
        [](const void* arguments) {
          VidrialEntry::run(*static_cast<const VidrialEntry::Arguments*>(arguments));
        },
    .dynamic_shared = [] { return reinterpret_cast<char*>(vidrial::detail::memory); },
    .shared_bytes = VidrialEntry::shared_bytes,
    .threads = VidrialKernel::threads,
    .blocks_per_sm = VidrialEntry::blocks_per_sm,
    .blocks_per_cluster = VidrialEntry::blocks_per_cluster,
    .compute_capability = vidrial::Arch::compute_capability,
    .starts_early = VidrialEntry::starts_early};
