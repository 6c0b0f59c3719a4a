"""From a JSON schema to a regex, from that to an automaton over bytes, and from that to one over tokens."""
