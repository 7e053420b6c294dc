// Checks a ledger's checkpoints and proofs with Go's sumdb packages, and prints "ok" or the error for each.
package main

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"os"
	"strconv"
	"strings"

	"golang.org/x/mod/sumdb/note"
	"golang.org/x/mod/sumdb/tlog"
)

// A case with Old is a consistency proof, and one without is an inclusion proof.
type testCase struct{ Key, Proof, Old string }

func open(signed string, verifier note.Verifier) (tlog.Tree, error) {
	opened, err := note.Open([]byte(signed), note.VerifierList(verifier))
	if err != nil {
		return tlog.Tree{}, err
	}
	lines := strings.Split(opened.Text, "\n")
	if lines[0] != verifier.Name() {
		return tlog.Tree{}, fmt.Errorf("wrong origin %q", lines[0])
	}
	root, err := tlog.ParseHash(lines[2])
	return tlog.Tree{N: number(lines[1]), Hash: root}, err
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func number(text string) int64 { return must(strconv.ParseInt(text, 10, 64)) }

func hashes(lines []string) (parsed []tlog.Hash) {
	for _, line := range lines {
		parsed = append(parsed, must(tlog.ParseHash(line)))
	}
	return parsed
}

func check(c testCase) error {
	verifier := must(note.NewVerifier(c.Key))
	head, signed, _ := strings.Cut(c.Proof, "\n\n")
	lines := strings.Split(head, "\n")
	tree, err := open(signed, verifier)
	if err != nil {
		return err
	}
	if c.Old == "" {
		entry := must(base64.StdEncoding.DecodeString(strings.TrimPrefix(lines[1], "extra ")))
		index := number(strings.TrimPrefix(lines[2], "index "))
		return tlog.CheckRecord(hashes(lines[3:]), tree.N, tree.Hash, index, tlog.RecordHash(entry))
	}
	old, err := open(c.Old, verifier)
	if err != nil {
		return err
	}
	return tlog.CheckTree(hashes(lines[1:]), tree.N, tree.Hash, number(strings.TrimPrefix(lines[0], "old ")), old.Hash)
}

func main() {
	var cases []testCase
	if err := json.NewDecoder(os.Stdin).Decode(&cases); err != nil {
		panic(err)
	}
	for _, c := range cases {
		if err := check(c); err != nil {
			fmt.Println(strings.ReplaceAll(err.Error(), "\n", " "))
		} else {
			fmt.Println("ok")
		}
	}
}
