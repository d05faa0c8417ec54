"""Matrix products on the CPU. Convolutions and attention are built from `blocks`."""
