kind: function
function: null
column: null
workers: null
weight: 1.0
