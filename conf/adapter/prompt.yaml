kind: prompt
tokens: null
text: null
