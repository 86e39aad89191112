//! Sockets, devices and the key agents.
