"""The parts of the benchmark of sizes that live on the device."""
