//! The queue for sub-agents, and init under bad requests.
