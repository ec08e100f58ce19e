// What is open: a model's description, the server's hints about it, and the user's draft of a request to it.

export const current = { model: null, hints: null, draft: null };
