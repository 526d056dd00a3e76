"""The run folder, checkpoints and exports, and the callbacks that write them."""
