"""From a descriptor and options to a plan: given, saved, or chosen by a heuristic. Nothing here compiles."""
