package claims

// DataIsKept is in the message of a node that will not let a claim start empty, because some node has its data.
// An event has nothing but its text to tell one failure to provision from another.
const DataIsKept = "kubectl localpath recover"
