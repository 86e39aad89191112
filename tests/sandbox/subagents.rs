//! Sandboxes inside sandboxes.
