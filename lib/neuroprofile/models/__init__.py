"""Networks of any framework behind one interface. A framework is imported only when such a model is opened."""
