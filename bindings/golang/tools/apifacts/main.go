// Command apifacts prints the API of the importable packages under a folder, one fact a line.
// It reads only syntax, so it needs no dependencies and no build.
package main

import (
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"io/fs"
	"log"
	"os"
	"path/filepath"
	"strings"
)

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: apifacts FOLDER")
	}
	root := os.Args[1]
	err := filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.IsDir() {
			return err
		}
		if entry.Name() == "internal" || entry.Name() == "testdata" {
			return filepath.SkipDir
		}
		name, err := filepath.Rel(root, path)
		if err != nil {
			return err
		}
		return describeFolder(path, filepath.ToSlash(name))
	})
	if err != nil {
		log.Fatal(err)
	}
}

func describeFolder(folder, name string) error {
	entries, err := os.ReadDir(folder)
	if err != nil {
		return err
	}
	api := surface{members: map[string][]string{}, embeds: map[string][]string{}}
	for _, entry := range entries {
		if !strings.HasSuffix(entry.Name(), ".go") || strings.HasSuffix(entry.Name(), "_test.go") {
			continue
		}
		path := filepath.Join(folder, entry.Name())
		file, err := parser.ParseFile(token.NewFileSet(), path, nil, parser.ParseComments)
		if err != nil {
			return err
		}
		if file.Name.Name == "main" {
			continue
		}
		fmt.Println(name, "package", file.Name.Name)
		if !ast.IsGenerated(file) {
			api.addFile(file)
		}
	}
	for _, fact := range api.facts() {
		fmt.Printf("%s.%s\n", name, fact)
	}
	return nil
}
