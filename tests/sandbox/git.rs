//! Git in all its layouts.
