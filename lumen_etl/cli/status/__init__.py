"""Works out the parts of the `status` screen: what needs attention, and which ledgers the tables hold."""
