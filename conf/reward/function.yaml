kind: function
function: null
weight: 1.0
