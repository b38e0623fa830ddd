"""The Gymnasium interfaces, and the batching of actions and results that implements them."""
