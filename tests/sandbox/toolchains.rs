//! Compilers, package managers and their caches.
