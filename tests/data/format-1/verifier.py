def check(question, response, gold):
    return gold in response.split()
