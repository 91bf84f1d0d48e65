"""Many layers as one: a graph of descriptors is fused, laid out, placed in one arena and run by one native call."""
