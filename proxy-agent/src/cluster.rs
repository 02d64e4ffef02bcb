//! The objects that the agent knows, and which Services have changed.
