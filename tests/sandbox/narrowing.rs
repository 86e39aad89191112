//! A child never holds more than its parent.
