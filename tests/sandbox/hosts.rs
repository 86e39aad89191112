//! Hosts of other shapes: layouts, identities, containers.
